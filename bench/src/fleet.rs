//! What a fleet of agents costs the API server and etcd: when all start, in steady churn, and after the server restarts.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use lab::{ControlPlane, Host, Lab, Metrics, Mode, Outcome, Protocol, Proxy, Subject, Variant};

use crate::cluster::{self, Cluster, Size};
use crate::figures::{Measure, Row, Section, poll};
use crate::meter::{cpu_of, field};

const SIZE: Size = Size { services: 1000, endpoints: 5 };
const CHANGES: u32 = 200;
const CHANGE_INTERVAL: Duration = Duration::from_millis(200);
/// Holds every list that a restart causes.
const AFTER_RESTART: Duration = Duration::from_secs(45);
const LIMIT: Duration = Duration::from_secs(600);
const LARGE_CLUSTER: f64 = 5000.0;
const SAMPLES_PER_SECOND: u32 = 10;

/// What the control plane spends in one phase.
#[derive(Clone, Copy, Default)]
struct Cost {
    /// In seconds, beyond what it takes when idle.
    cpu: f64,
    bytes: f64,
    /// The most in any one second.
    peak_bytes: f64,
    /// In seconds, until 95 % of the bytes were sent.
    span: f64,
}

struct Server<'a> {
    api: &'a ControlPlane,
    /// The part of a core that it takes with no agent and no change.
    idle: f64,
}

pub fn run(agents: u8) -> Section {
    let Cluster { api, .. } = &Cluster::new(SIZE);
    let mut server = Server { api, idle: 0.0 };
    std::thread::sleep(Duration::from_secs(10));
    server.idle = server.cost(|| std::thread::sleep(Duration::from_secs(20))).cpu / 20.0;
    // The writes and the server's own start cost something with no agent too.
    let alone = [server.cost(|| churn(api, 0)), server.cost(|| restart(api, 0, &[]))];
    // kube-proxy asks the same of the server in every mode, and this one leaves the most of the machine to the server.
    let subjects = [(1, Subject::fairlead(Mode::Nftables)), (2, Subject::kube_proxy(Mode::Iptables(Variant::Legacy)))];
    let rows = subjects.map(|(turn, subject)| measure(&server, turn, subject, agents, alone));
    Section::new(format!("A fleet of {agents} at {SIZE}"), rows)
}

fn measure(server: &Server<'_>, turn: u8, subject: Subject, agents: u8, alone: [Cost; 2]) -> Row {
    let (api, mut row) = (server.api, Row::new(if subject.is_fairlead() { "Fairlead" } else { "kube-proxy" }));
    let nodes = api.crowd(turn, agents);
    // The server has a machine of its own in a real cluster, and the agents must not slow it here.
    let spawn = |node| {
        let agent = subject.command(node);
        let mut command = std::process::Command::new("nice");
        command.arg("-19").arg(agent.get_program()).args(agent.get_args());
        command.envs(agent.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.arg("--kubeconfig").arg(api.kubeconfig("proxy")).arg(Lab::cluster_cidr_flag());
        Proxy::spawn(node, command.args((!subject.is_fairlead()).then_some("--iptables-min-sync-period=10s")))
    };
    let (mut proxies, marker) = (Vec::new(), mark(api, 3 * turn));
    let start = server.cost(|| {
        proxies.extend(nodes.iter().map(spawn));
        wait_for(marker, &nodes);
    });
    let churn = server.cost(|| {
        churn(api, turn);
        wait_for(mark(api, 3 * turn + 1), &nodes);
    });
    let restart = server.cost(|| restart(api, turn, &nodes));
    let requests = Metrics(api.must("GET", "/metrics", &serde_json::Value::Null));
    drop(proxies);

    let (agents, changes) = (f64::from(agents), f64::from(CHANGES));
    let mut put = |measure, value: f64| row.put(measure, [value / agents]);
    put(Measure::ServerStartCpu, start.cpu * 1e3);
    put(Measure::ServerStartBytes, start.bytes / 1e3);
    put(Measure::ServerChangeCpu, (churn.cpu - alone[0].cpu) * 1e6 / changes);
    put(Measure::ServerChangeBytes, churn.bytes / changes);
    put(Measure::ServerRestartCpu, (restart.cpu - alone[1].cpu) * 1e3);
    put(Measure::ServerRestartBytes, restart.bytes / 1e3);
    put(Measure::RestartLists, lists_of_slices(&requests));
    put(Measure::LargeStartCpu, start.cpu * LARGE_CLUSTER);
    put(Measure::LargeStartBytes, start.bytes * LARGE_CLUSTER / 1e6);
    put(Measure::LargeChangeCpu, (churn.cpu - alone[0].cpu) * LARGE_CLUSTER * 1e3 / changes);
    row.put(Measure::RestartPeak, [100.0 * restart.peak_bytes / restart.bytes]);
    row.put(Measure::RestartSpan, [restart.span]);
    row
}

fn churn(api: &ControlPlane, turn: u8) {
    for change in 0..CHANGES {
        let mut filler = SIZE.filler(change + 1);
        filler.endpoints[0] = SIZE.filler(SIZE.services * (1 + u32::from(turn)) + change).endpoints.remove(0);
        api.apply(&filler.slices()[0]);
        std::thread::sleep(CHANGE_INTERVAL);
    }
}

fn restart(api: &ControlPlane, turn: u8, nodes: &[Host]) {
    api.during_outage(|| {});
    let marker = mark(api, 3 * turn + 2);
    std::thread::sleep(AFTER_RESTART);
    wait_for(marker, nodes);
}

/// Creates a Service without endpoints, and returns its number.
fn mark(api: &ControlPlane, index: u8) -> u32 {
    let number = SIZE.services + 10 * (1 + u32::from(index));
    api.apply(&cluster::service(number).object);
    number
}

/// Only a node that has the marker refuses it.
fn wait_for(marker: u32, nodes: &[Host]) {
    for node in nodes {
        let probe = || node.probe_with(None, cluster::address_of(marker), Protocol::Tcp, Duration::from_millis(100));
        let has_it = || probe() == Outcome::Refused || (std::thread::sleep(Duration::from_millis(200)), false).1;
        poll(LIMIT, has_it).unwrap_or_else(|| panic!("{} has not caught up", node.name));
    }
}

/// Whole lists that the server has answered since its start.
fn lists_of_slices(Metrics(text): &Metrics) -> f64 {
    let labels = ["code=\"200\"", "resource=\"endpointslices\"", "scope=\"cluster\"", "verb=\"LIST\""];
    let lines = text.lines().filter(|line| labels.iter().all(|label| line.contains(label)));
    Metrics(Vec::from_iter(lines).join("\n")).sum("apiserver_request_total")
}

impl Server<'_> {
    fn cost(&self, work: impl FnOnce()) -> Cost {
        let (fabric, is_done) = (&self.api.fabric, AtomicBool::new(false));
        // The ninth number of a device is what it has sent.
        let sent = || field(format!("/proc/{}/net/dev", fabric.pid()), "fabric:", 8);
        let (cpu, started) = (cpu_of(&fabric.cgroup), Instant::now());
        let samples = std::thread::scope(|scope| {
            let sampler = scope.spawn(|| {
                let mut samples = vec![sent()];
                while !is_done.load(Ordering::Relaxed) && started.elapsed() < 2 * LIMIT {
                    std::thread::sleep(Duration::from_secs(1) / SAMPLES_PER_SECOND);
                    samples.push(sent());
                }
                samples
            });
            work();
            is_done.store(true, Ordering::Relaxed);
            sampler.join().expect("it only reads")
        });
        let seconds = samples.windows(SAMPLES_PER_SECOND as usize + 1);
        let bytes = samples[samples.len() - 1] - samples[0];
        let share = samples.partition_point(|sent| sent - samples[0] < 0.95 * bytes) as f64 / samples.len() as f64;
        Cost {
            span: share * started.elapsed().as_secs_f64(),
            cpu: (cpu_of(&fabric.cgroup) - cpu).as_secs_f64() - self.idle * started.elapsed().as_secs_f64(),
            bytes,
            peak_bytes: seconds.map(|it| it[it.len() - 1] - it[0]).fold(0.0, f64::max),
        }
    }
}
