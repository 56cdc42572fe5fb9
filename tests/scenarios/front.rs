//! An HTTP front before the real API server, which can misbehave on request.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::support::*;

/// The longest that one answer is held up.
const LIMIT_SECONDS: u32 = 400;

#[derive(Clone)]
pub enum Fault {
    /// With further header lines.
    Status(u16, &'static str),
    Json(String),
    /// Begins an answer, and sends no more.
    Stall,
    /// Sends a space every second.
    Trickle,
}

#[derive(Default)]
struct State {
    /// By a text in the request's line.
    faults: Vec<(&'static str, Fault)>,
    requests: Vec<String>,
    open: Vec<TcpStream>,
}

pub struct Front {
    state: Arc<Mutex<State>>,
    listener: TcpListener,
    _upstream: Process,
}

impl Front {
    pub fn start(lab: &Lab<'_>) -> Self {
        let socket = lab.folder.join("api.sock");
        let mut kubectl = lab.elsewhere.command(program("kubectl"));
        kubectl
            .args(["proxy", "--disable-filter", "--kubeconfig"])
            .arg(lab.api.kubeconfig("proxy"))
            .arg("--unix-socket")
            .arg(&socket);
        let upstream = Process::start("kubectl", &mut kubectl);
        upstream.logs("Starting to serve");
        let listener = lab.elsewhere.within(|| TcpListener::bind((lab.elsewhere.addresses[V4], 0))).unwrap();
        let (state, accepting) = (Arc::<Mutex<State>>::default(), listener.try_clone().unwrap());
        let shared = state.clone();
        std::thread::spawn(move || {
            for client in accepting.incoming().map_while(Result::ok) {
                let (state, socket) = (shared.clone(), socket.clone());
                std::thread::spawn(move || (answer(&client, &state, &socket).is_ok(), client.shutdown(Shutdown::Both)));
            }
        });
        Self { state, listener, _upstream: upstream }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.listener.local_addr().unwrap())
    }

    pub fn command(&self, lab: &Lab<'_>) -> std::process::Command {
        let mut command = lab.subject.command(&lab.node1);
        command.arg(format!("--master={}", self.url())).arg(Lab::cluster_cidr_flag());
        command
    }

    pub fn spawn<'a>(&self, lab: &'a Lab<'_>) -> Proxy<'a> {
        Proxy::spawn(&lab.node1, &mut self.command(lab))
    }

    pub fn fail(&self, requests_with: &'static str, fault: Fault) {
        self.state.lock().faults.push((requests_with, fault));
    }

    pub fn mend(&self) {
        self.state.lock().faults.clear();
    }

    /// Ends every open answer.
    pub fn cut(&self) {
        self.state.lock().open.drain(..).for_each(|stream| _ = stream.shutdown(Shutdown::Both));
    }

    /// The request lines so far that list the resource, or else that watch it.
    pub fn requests(&self, resource: &str, watches: bool) -> Vec<String> {
        // A question about one object is no list.
        let is_wanted =
            |line: &&String| line.contains(&format!("v1/{resource}?")) && line.contains("watch=true") == watches;
        self.state.lock().requests.iter().filter(is_wanted).cloned().collect()
    }
}

impl Drop for Front {
    fn drop(&mut self) {
        _ = socket2::SockRef::from(&self.listener).shutdown(Shutdown::Both);
        self.cut();
    }
}

fn answer(mut client: &TcpStream, state: &Mutex<State>, upstream: &std::path::Path) -> io::Result<()> {
    let mut reader = BufReader::new(client);
    let head: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let line = head.first().ok_or(io::ErrorKind::UnexpectedEof)?;
    let fault = {
        let mut state = state.lock();
        state.requests.push(line.clone());
        state.open.push(client.try_clone()?);
        state.faults.iter().find(|(text, _)| line.contains(text)).map(|(_, fault)| fault.clone())
    };
    let start = |status: u16, more: &str| {
        format!("HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nConnection: close\r\n{more}\r\n")
    };
    match fault {
        Some(Fault::Status(status, more)) => write!(client, "{}{{}}", start(status, more)),
        Some(Fault::Json(body)) => write!(client, "{}{body}", start(200, "")),
        Some(Fault::Stall) => {
            client.set_read_timeout(Some(Duration::from_secs(LIMIT_SECONDS.into())))?;
            write!(client, "{}", start(200, "")).and_then(|()| reader.fill_buf().map(drop))
        }
        Some(Fault::Trickle) => {
            write!(client, "{}", start(200, ""))?;
            (0..LIMIT_SECONDS)
                .try_for_each(|_| write!(client, " ").inspect(|()| std::thread::sleep(Duration::from_secs(1))))
        }
        None => {
            let server = std::os::unix::net::UnixStream::connect(upstream)?;
            write!(&server, "{}\r\nConnection: close\r\n\r\n", head.join("\r\n"))?;
            std::thread::scope(|scope| {
                scope.spawn(|| (io::copy(&mut reader, &mut &server).is_ok(), server.shutdown(Shutdown::Both)));
                io::copy(&mut &server, &mut client).and(client.shutdown(Shutdown::Both))
            })
        }
    }
}
