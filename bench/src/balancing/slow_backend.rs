//! What clients see when one backend of ten takes ten times as long. Each request is a connection.

use std::io::Read;
use std::net::{Shutdown, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use lab::{Family, Protocol, Service};

use super::Trial;
use crate::figures::{Measure, Row, milliseconds, quantile};

const PORT: u16 = 9000;
const BACKENDS: usize = 10;
/// How many requests a backend works on at once. Further ones wait in its queue.
const WORKERS: usize = 4;
const USUAL_TIME: Duration = Duration::from_millis(5);
/// An even part of this keeps the slow backend's workers busy for three quarters of the time.
const REQUESTS_PER_SECOND: f64 = 600.0;
const WARM_UP: f64 = 5.0;
const SECONDS: f64 = 30.0;
/// Enough that no request waits for another.
const CLIENTS: usize = 128;

pub fn measure(trial: &Trial<'_>, row: &mut Row) {
    let (lab, service) = (trial.lab, trial.served(Service { target_port: PORT, ..trial.service("slow", BACKENDS) }));
    let address = service.cluster().addresses[0];
    let listeners = Vec::from_iter(service.endpoints.iter().map(|endpoint| {
        let own = SocketAddr::new(endpoint.addresses[Family::V4], PORT);
        let listener = lab.a2.client_socket(Some(own), own, Protocol::Tcp);
        listener.set_linger(None).and(listener.set_read_timeout(None)).and(listener.listen(1024)).expect("a listener");
        listener
    }));
    // Requests come at random, whether or not the earlier ones have been answered.
    let mut random = fastrand::Rng::with_seed(1);
    let arrivals = std::iter::successors(Some(0.0), |at| Some(at - (1.0 - random.f64()).ln() / REQUESTS_PER_SECOND));
    let arrivals = Vec::from_iter(arrivals.take_while(|at| *at < WARM_UP + SECONDS));
    let (next, started) = (AtomicUsize::new(0), Instant::now());
    let client = || {
        let mut answers = Vec::new();
        while let Some(at) = arrivals.get(next.fetch_add(1, Ordering::Relaxed)) {
            let (mut socket, due) =
                (lab.client.client_socket(None, address, Protocol::Tcp), started + Duration::from_secs_f64(*at));
            std::thread::sleep(due - Instant::now());
            let mut backend = [0];
            let patient = socket.set_read_timeout(Some(Duration::from_secs(10)));
            patient
                .and(socket.connect(&address.into()))
                .and_then(|()| socket.read_exact(&mut backend))
                .expect("an answer");
            answers.extend((*at >= WARM_UP).then(|| (milliseconds(due.elapsed()), backend == [0])));
        }
        answers
    };
    let answers = std::thread::scope(|scope| {
        for (index, listener) in listeners.iter().enumerate().flat_map(|it| [it; WORKERS]) {
            scope.spawn(move || {
                while let Ok((stream, _)) = listener.accept() {
                    std::thread::sleep(USUAL_TIME * if index == 0 { 10 } else { 1 });
                    _ = stream.send(&[index as u8]);
                }
            });
        }
        let clients = Vec::from_iter((0..CLIENTS).map(|_| scope.spawn(client)));
        let answers = Vec::from_iter(clients.into_iter().map(|it| it.join()));
        listeners.iter().for_each(|listener| _ = listener.shutdown(Shutdown::Read));
        Vec::from_iter(answers.into_iter().flat_map(|it| it.expect("every request is answered")))
    });
    let (times, count) = (Vec::from_iter(answers.iter().map(|it| it.0)), answers.len() as f64);
    row.put(Measure::SlowShare, [100.0 * answers.iter().filter(|it| it.1).count() as f64 / count]);
    row.put(Measure::MeanRequest, [times.iter().sum::<f64>() / count]);
    row.put(Measure::SlowRequest, [quantile(times, 0.99)]);
}
