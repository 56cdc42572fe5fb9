//! Changes to a running contender.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use lab::{Host, Lab, Mode, PinnedUdp, Protocol, Target};

use crate::cluster::{self, Size};
use crate::figures::{Measure, Row, milliseconds, poll, quantile};
use crate::floors::Watcher;
use crate::meter::Meter;

/// Slow contenders get fewer samples, but never fewer than three.
const BUDGET: Duration = Duration::from_secs(6);
const CHURN_WRITERS: u32 = 4;
const CHURN_INTERVAL: Duration = Duration::from_millis(5);
const FLOWS: u32 = 100_000;
pub const UDP_SERVICE: u32 = 5;

pub struct Updates<'a> {
    lab: &'a Lab<'a>,
    size: Size,
    pub meter: Meter,
    limit: Duration,
    watcher: Watcher,
    /// The Service that is moved between two pods, and how often it has been.
    number: u32,
    moves: usize,
}

/// Spreads flows evenly over the first UDP Services. Returns one more, to the very first, which leads to `lab.a`.
pub fn fill_conntrack(lab: &Lab<'_>, services: u32, flows: u32) -> PinnedUdp {
    lab.node1.sysctl("netfilter/nf_conntrack_udp_timeout", "1200");
    for port in 0..flows / services {
        let source = Some((lab::Family::V4.unspecified(), 20_000 + port as u16).into());
        let socket = lab.client.client_socket(source, cluster::address_of(UDP_SERVICE), Protocol::Udp);
        (0..services).for_each(|index| _ = socket.send_to(b"", &cluster::address_of(index * 10 + UDP_SERVICE).into()));
    }
    let tracked: u32 = lab.node1.sh("conntrack -C").trim().parse().expect("a count");
    assert!(tracked >= flows, "conntrack holds only {tracked} flows");
    let flow = PinnedUdp::open(
        &lab.client,
        &Target { addresses: vec![cluster::address_of(UDP_SERVICE)], protocol: Protocol::Udp },
    );
    flow.reaches(&lab.a);
    // A reply is lost if its entry is deleted under it.
    flow.0[0].set_read_timeout(Some(Duration::from_millis(5))).expect("a socket");
    flow
}

fn rounds(most: usize) -> impl Iterator<Item = usize> {
    let began = Instant::now();
    (0..most).take_while(move |round| *round < 3 || began.elapsed() < BUDGET)
}

impl<'a> Updates<'a> {
    pub fn new(lab: &'a Lab<'a>, size: Size, meter: Meter, limit: Duration) -> Self {
        let number = size.samples()[1];
        Self {
            lab,
            size,
            meter,
            limit,
            watcher: Watcher::start(lab.api, &cluster::service(number).slices()[0]),
            number,
            moves: 0,
        }
    }

    pub fn at_rest(&mut self, row: &mut Row) -> Option<()> {
        let one = |_| (self.move_once(), self.meter.rest(self.limit)).0;
        let (times, lags): (Vec<_>, Vec<_>) = rounds(41).map(one).collect::<Option<_>>()?;
        row.put(Measure::Update, times);
        row.put(Measure::Lag, lags);
        Some(())
    }

    pub fn non_updates(&mut self, row: &mut Row) {
        let (mut filler, before) = (self.size.filler(2), self.meter.cpu());
        let write = |round: usize| {
            filler.endpoints[0].fields["targetRef"]["resourceVersion"] = round.to_string().into();
            self.lab.api.apply(&filler.slices()[0]);
            // Apart, so that no two are handled as one.
            std::thread::sleep(Duration::from_millis(30));
        };
        let count = rounds(100).map(write).count();
        self.meter.rest(self.limit);
        row.put(Measure::NonUpdateCpu, [milliseconds(self.meter.cpu() - before) / count as f64]);
    }

    /// Meanwhile 200 other Services a second each get one endpoint replaced.
    pub fn under_churn(&mut self, row: &mut Row) -> Option<()> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let (lab, size, limit, stop, began) = (self.lab, self.size, self.limit, AtomicBool::new(false), Instant::now());
        let first = NEXT.load(Ordering::Relaxed);
        let churn = || {
            while !stop.load(Ordering::Relaxed) && began.elapsed() < 4 * limit {
                let change = NEXT.fetch_add(1, Ordering::Relaxed);
                std::thread::sleep((CHURN_INTERVAL * (change - first)).saturating_sub(began.elapsed()));
                let mut filler = size.filler(change % (size.services / 10) * 10 + 3);
                filler.endpoints[0] = size.filler(size.services + 1 + change % 9973).endpoints.remove(0);
                lab.api.apply(&filler.slices()[0]);
            }
        };
        let (lags, rate) = std::thread::scope(|scope| {
            (0..CHURN_WRITERS).for_each(|_| drop(scope.spawn(churn)));
            let one = |_| (self.move_once().map(|(_, lag)| lag), std::thread::sleep(Duration::from_millis(15))).0;
            let lags: Option<Vec<_>> = rounds(300).map(one).collect();
            stop.store(true, Ordering::Relaxed);
            (lags, f64::from(NEXT.load(Ordering::Relaxed) - first) / began.elapsed().as_secs_f64())
        });
        self.meter.rest(limit);
        row.put(Measure::BusyLag, [quantile(lags?, 0.99)]);
        row.put(Measure::ChurnRate, [rate]);
        Some(())
    }

    /// A relay would refuse so many flows.
    pub fn among_udp_flows(&mut self, row: &mut Row) -> Option<()> {
        let (lab, services) = (self.lab, self.size.services / 10);
        if lab.subject.mode == Mode::Userspace {
            return Some(());
        }
        let flow = fill_conntrack(lab, services, FLOWS);
        let (mut backends, limit) = ([&lab.a2, &lab.a].into_iter().cycle(), self.limit);
        let mut change = || {
            let (backend, started) = (backends.next().expect("a cycle"), Instant::now());
            lab.api.apply(&cluster::service(UDP_SERVICE).to(&[backend]).slices()[0]);
            let flow = &flow;
            move || Some(milliseconds(poll(limit, || flow.ask()[0].backend() == Some(backend.name))? - started))
        };
        let (mut cpus, mut moves, mut lags) = (Vec::new(), Vec::new(), Vec::new());
        for _ in rounds(9) {
            let before = self.meter.cpu();
            moves.push(change()()?);
            // A sweep of unanswered connects may follow, and belongs to the change.
            std::thread::sleep(Duration::from_millis(200));
            self.meter.rest(limit);
            cpus.push(milliseconds(self.meter.cpu() - before));
        }
        for _ in rounds(9) {
            let has_moved = change();
            lags.push(self.move_once()?.1);
            has_moved()?;
            self.meter.rest(limit);
        }
        row.put(Measure::UdpCpu, cpus);
        row.put(Measure::UdpMove, moves);
        row.put(Measure::LagBesideUdp, lags);
        Some(())
    }

    /// The time to the new backend's first answer: from before the write, and from the watcher's event.
    fn move_once(&mut self) -> Option<(f64, f64)> {
        self.moves += 1;
        let (lab, size, number) = (self.lab, self.size, self.number);
        let backend: &Host = if self.moves % 2 == 1 { &lab.a2 } else { &lab.a };
        let (slice, started) = (cluster::service(number).to(&[backend]).slices().remove(0), Instant::now());
        let answered = std::thread::scope(|scope| {
            scope.spawn(|| lab.api.apply(&slice));
            poll(self.limit, || size.answers(lab, number, backend))
        })?;
        let time = milliseconds(answered - started);
        Some((time, time - milliseconds(self.watcher.first_since(started) - started)))
    }
}
