//! TCP through the node. The benchmark plays both the clients and the backends, a burst of connections at a time.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ebpf::traffic::{BURST, FRAME_LENGTH, Frame, SCRIPTED, SCRIPTED_LENGTH, Script, Traffic};

use super::frames::{ACK, Ends, FIN, PUSH, SYN, Segment};

const CLIENT: usize = 0;
const BACKEND: usize = 1;
/// A request and its answer, after which the backend closes first, as that leaves it the TIME_WAIT.
const REST_OF_LIFE: [(usize, u8); 5] =
    [(CLIENT, ACK | PUSH), (BACKEND, ACK | PUSH), (BACKEND, ACK | FIN), (CLIENT, ACK | FIN), (BACKEND, ACK)];

#[derive(Clone, Copy)]
pub struct Connection {
    /// For each side, the ends of what it sends.
    ends: [Ends; 2],
    /// For each side, its next sequence number.
    sequences: [u32; 2],
    timestamp: u32,
}

pub struct Player {
    pub traffic: Traffic,
    pub frontend: SocketAddr,
    /// No client comes twice.
    pub clients: u32,
}

impl Connection {
    fn segment(&self, side: usize, flags: u8) -> Segment {
        let acknowledged = if flags == SYN { 0 } else { self.sequences[1 - side] };
        Segment {
            ends: self.ends[side],
            sequence: self.sequences[side],
            acknowledged,
            flags,
            timestamp: self.timestamp,
        }
    }

    /// For each direction, a segment as the node receives it and as it sends it on.
    pub fn pairs(&self, first_number: u64) -> [[Frame; 2]; 2] {
        [CLIENT, BACKEND].map(|side| {
            let (sent, [to, from]) = (self.segment(side, ACK | PUSH), self.ends[1 - side]);
            let payload = [&[0; 2][..], &(first_number + side as u64).to_ne_bytes()].concat();
            [sent, Segment { ends: [from, to], ..sent }].map(|it| it.frame::<FRAME_LENGTH>(0, Some(&payload)))
        })
    }
}

impl Player {
    /// With the time of each burst that was handled in one go.
    pub fn open(&mut self) -> (Vec<Connection>, Vec<Option<Duration>>) {
        let new = |number: u32| {
            let client = (
                [172, 20, 1 + (number % 250) as u8, 1 + (number / 250 % 250) as u8],
                20_000 + (number / 62_500) as u16,
            );
            let sequences = [fastrand::u32(..), fastrand::u32(..)];
            Connection { ends: [[client.into(), self.frontend]; 2], sequences, timestamp: fastrand::u32(..) }
        };
        let mut connections = Vec::from_iter((self.clients..self.clients + BURST).map(new));
        self.clients += BURST;
        let steps = [(CLIENT, SYN), (BACKEND, SYN | ACK), (CLIENT, ACK)];
        let times = steps.map(|(side, flags)| self.send(&mut connections, side, flags));
        (connections, times.into())
    }

    /// Opens and closes `rate` connections a second for `span`. Returns the node's time for each, after the first second.
    pub fn come_and_go(&mut self, rate: u32, span: Duration) -> Duration {
        let (started, mut counted) = (Instant::now(), Vec::new());
        let steps = (0..).map(|step| Duration::from_secs(1) * step * BURST / rate).take_while(|due| *due < span);
        for due in steps {
            std::thread::sleep(due.saturating_sub(started.elapsed()));
            let (mut connections, mut times) = self.open();
            times.extend(REST_OF_LIFE.map(|(side, flags)| self.send(&mut connections, side, flags)));
            counted.extend(times.into_iter().sum::<Option<Duration>>().filter(|_| due.as_secs() >= 1));
        }
        assert!(started.elapsed() < span.mul_f64(1.1), "the connections came too slowly");
        let due = (span.as_secs() as u32 - 1) * rate / BURST;
        assert!(counted.len() as u32 > due / 4 * 3, "only {} of {due} bursts were handled in one go", counted.len());
        counted.iter().sum::<Duration>() / (counted.len() as u32 * BURST)
    }

    /// Each segment must come out as the other side expects it.
    fn send(&mut self, connections: &mut [Connection], side: usize, flags: u8) -> Option<Duration> {
        let payload = (flags & PUSH != 0).then_some([0; SCRIPTED_LENGTH - 54]);
        let mut frames: Script = std::array::from_fn(|place| {
            let id = u16::from_be_bytes([SCRIPTED, place as u8]);
            connections[place].segment(side, flags).frame(id, payload.as_ref().map(|it| &it[..]))
        });
        let took = self.traffic.play(&mut frames).unwrap_or_else(|error| panic!("{error}"));
        for (connection, frame) in connections.iter_mut().zip(&frames) {
            let [from, to] = Segment::ends_of(frame);
            if flags == SYN {
                assert!(to.port() == super::BACKEND_PORT, "a SYN came out for {to}");
                connection.ends[BACKEND] = [to, from];
            }
            assert_eq!([to, from], connection.ends[1 - side], "a segment with the flags {flags:#x}");
            let length = payload.map_or(usize::from(flags & (SYN | FIN) != 0), |it| it.len());
            connection.sequences[side] = connection.sequences[side].wrapping_add(length as u32);
        }
        took
    }
}
