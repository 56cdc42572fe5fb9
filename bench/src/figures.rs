//! What is measured, and the samples of it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::cluster::Size;

macro_rules! measures {
    ($($name:ident: $title:literal, $unit:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Measure { $($name,)* }

        impl Measure {
            pub fn title_and_unit(self) -> (&'static str, &'static str) {
                match self { $(Self::$name => ($title, $unit),)* }
            }
        }
    };
}

measures! {
    Start: "Start until Services answer", "s";
    PlainDownload: "The download without gzip", "s";
    StartCpu: "CPU for the start", "s";
    RestartCpu: "CPU for a restart over those rules", "s";
    RestartOverStart: "That, over the start", "x";
    UpdateInReadBack: "File saved to first answer during a read-back, 99th percentile", "ms";
    BesideRanges: "Another Service's slowest update, beside 40 ports with 1,000 ranges", "ms";
    BesideWide: "The same, beside each of 21 wide shapes", "ms";
    SweepCpu: "CPU for sweeps, of one core", "%";
    LastReset: "Slice written to the last reset", "s";
    UpdateBeforeResets: "Another Service's update before that", "ms";
    UpdateAmongResets: "The same meanwhile", "ms";
    Update: "Update, from the API write", "ms";
    Lag: "Update, from the watch event", "ms";
    BusyLag: "99th percentile of that, under churn", "ms";
    ChurnRate: "Churn reached", "changes/s";
    Replace: "File saved to first answer: one endpoint", "ms";
    Add: "File saved to first answer: a new Service", "ms";
    NonUpdateCpu: "CPU for an event that changes no rule", "ms";
    RenewalCpu: "CPU for a Node's new status", "ms";
    NewNodeCpu: "CPU for a new Node", "ms";
    UdpCpu: "CPU for a UDP change among 100,000 flows", "ms";
    UdpMove: "A live UDP flow reaches its new backend", "ms";
    LagBesideUdp: "A TCP update during that, from the watch event", "ms";
    Repair: "Rules flushed to first answer", "ms";
    WholeRepair: "Rules flushed until all are back", "ms";
    PeakRss: "Peak RSS, with children", "MiB";
    KernelMemory: "Kernel memory", "MiB";
    IdleCpu: "Idle CPU", "%";
    Connect: "Connect to a cluster IP, over no proxy", "x";
    RoundTrip: "Round trip through a cluster IP, over no proxy", "x";
    OtherConnect: "Connect from pod to pod, over no proxy", "x";
    OtherRoundTrip: "Round trip from pod to pod, over no proxy", "x";
    OutsideConnect: "Connect from outside to a NodePort, over no proxy", "x";
    ConnectBesideNat: "Where the CNI masquerades: a connect to a cluster IP", "x";
    OtherConnectBesideNat: "Where the CNI masquerades: a connect to a pod", "x";
    MetricsCost: "Connect with --service-metrics, over without", "x";
    Ejection: "A backend falls silent to its ejection", "s";
    AlgorithmCost: "A connect, over one at random", "x";
    HashedUpdate: "Slice of 100 written to first answer", "ms";
    FlowsMoved: "The others' flows moved when one of ten goes", "%";
    BusiestOfShort: "Busiest of ten over the mean: 10,000 short connections", "x";
    BusiestOfLasting: "The same: 300 lasting connections", "x";
    SlowShare: "With one of ten 10 times slower: its part of the requests", "%";
    MeanRequest: "The mean request then", "ms";
    SlowRequest: "The 99th percentile then", "ms";
    ServerStartCpu: "All start: server CPU per agent", "ms";
    ServerStartBytes: "All start: sent per agent", "kB";
    ServerChangeCpu: "A change: server CPU per agent", "µs";
    ServerChangeBytes: "A change: sent per agent", "bytes";
    ServerRestartCpu: "The server restarts: its CPU per agent", "ms";
    ServerRestartBytes: "The server restarts: sent per agent", "kB";
    RestartLists: "The server restarts: full lists of EndpointSlices", "per agent";
    RestartPeak: "The server restarts: sent in the busiest second", "% of all";
    RestartSpan: "The server restarts: until 95 % is sent", "s";
    LargeStartCpu: "Extrapolated to 5,000 nodes: CPU when all start", "s";
    LargeStartBytes: "Extrapolated to 5,000 nodes: sent when all start", "MB";
    LargeChangeCpu: "Extrapolated to 5,000 nodes: CPU for a change", "ms";
    EdgeRate: "Packets of 1,000 UDP flows for a CPU-second", "millions";
    EdgeUdp: "That, over kube-proxy's", "x";
    EdgeTcp: "The same with 1,000 TCP flows", "x";
    EdgeManyFlows: "The same with 250,000 TCP flows", "x";
    EdgeConnections: "TCP connections from SYN to FIN, 5,000 a second to one backend", "x";
    DirectIngress: "Direct return at the ingress, a million UDP flows", "x";
    DirectBackend: "Direct return at the backend's node", "x";
    Throughput: "One echoed stream", "Gbit/s";
    ConnectionRate: "Connections", "1/s";
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
    pub samples: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub contender: String,
    pub figures: BTreeMap<Measure, Spread>,
    /// The limit in seconds, if the contender was cut off at it. The figures end there.
    pub over_the_limit: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Section {
    pub title: String,
    /// For the table of sizes.
    pub size: Option<Size>,
    pub rows: Vec<Row>,
}

impl Section {
    pub fn new(title: impl ToString, rows: impl IntoIterator<Item = Row>) -> Self {
        Self { title: title.to_string(), size: None, rows: rows.into_iter().collect() }
    }

    pub fn is_from_manifests(&self) -> bool {
        self.rows.iter().any(|row| row.figures.contains_key(&Measure::Replace))
    }
}

impl Row {
    pub fn new(contender: impl ToString) -> Self {
        eprintln!("measuring {}", contender.to_string());
        Self { contender: contender.to_string(), figures: BTreeMap::new(), over_the_limit: None }
    }

    pub fn put(&mut self, measure: Measure, samples: impl IntoIterator<Item = f64>) {
        let samples = Vec::from_iter(samples);
        if !samples.is_empty() {
            let [least, median, most] = [0.0, 0.5, 1.0].map(|share| quantile(samples.clone(), share));
            eprintln!("  {measure:?}: {median:.3} ({least:.3} to {most:.3})");
            self.figures.insert(measure, Spread { median, least, most, samples: samples.len() });
        }
    }
}

pub fn quantile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * share).round() as usize]
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

/// Returns when `is_done` first held, or `None` at the limit. The pause grows with the wait, so that polling takes
/// little of the machine and adds at most 2 % to a time.
pub fn poll(limit: Duration, mut is_done: impl FnMut() -> bool) -> Option<Instant> {
    let started = Instant::now();
    while !is_done() {
        (started.elapsed() < limit)
            .then(|| std::thread::sleep(Duration::from_micros(100).max(started.elapsed() / 50)))?;
    }
    Some(Instant::now())
}
