//! The application in the pods of the lab's cluster. It answers as the lab's hosts do: with its name, the port and the
//! source that it saw, and then an echo.
//!
//! `app` serves, `app ask HOST:PORT` prints one answer, and under any other name it does nothing.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;
use std::{env, io, thread};

use nix::sys::signal::{SigSet, Signal};

fn main() -> io::Result<()> {
    let stop = SigSet::from(Signal::SIGTERM);
    stop.thread_block()?;
    match &Vec::from_iter(env::args())[..] {
        [name] if name == "app" => serve(|| _ = stop.wait()),
        [name, verb, target] if name == "app" && verb == "ask" => {
            let mut line = String::new();
            BufReader::new(TcpStream::connect(target)?).read_line(&mut line)?;
            io::stdout().write_all(line.as_bytes())
        }
        _ => Ok(stop.wait().map(drop)?),
    }
}

/// After the signal it goes on serving: as ready for `SERVES_FOR` seconds, and then as unready for `DRAINS_FOR`.
fn serve(wait_for_signal: impl Fn()) -> io::Result<()> {
    let variable = |name| env::var(name).unwrap_or_default();
    let (name, first_port) = (&*variable("POD_NAME").leak(), variable("PORT").parse().unwrap_or(8080));
    // A reply must leave from the address that was asked, of which a node has several.
    let addresses = Vec::from_iter(variable("POD_IPS").split(',').filter_map(|it| it.parse::<IpAddr>().ok()));
    for address in addresses.iter().flat_map(|ip| [first_port, first_port + 1].map(|it| SocketAddr::new(*ip, it))) {
        let greeting = move |source: SocketAddr| format!("{name} {} {}\n", address.port(), source.ip());
        let (listener, socket) = (TcpListener::bind(address)?, UdpSocket::bind(address)?);
        thread::spawn(move || {
            while let Ok((stream, source)) = listener.accept() {
                let echo =
                    move || (&stream).write_all(greeting(source).as_bytes()).and(io::copy(&mut &stream, &mut &stream));
                thread::spawn(echo);
            }
        });
        thread::spawn(move || {
            let mut buffer = vec![0; 65536];
            while let Ok((length, source)) = socket.recv_from(&mut buffer) {
                let reply = if length < 64 { greeting(source).into() } else { buffer[..length].to_vec() };
                _ = socket.send_to(&reply, source);
            }
        });
    }

    // The readiness probe connects here.
    let readiness = TcpListener::bind((Ipv6Addr::UNSPECIFIED, first_port - 1))?;
    let accepting = readiness.try_clone()?;
    thread::spawn(move || while accepting.accept().is_ok() {});
    wait_for_signal();
    let pause = |name| thread::sleep(Duration::from_secs(variable(name).parse().unwrap_or(0)));
    pause("SERVES_FOR");
    socket2::SockRef::from(&readiness).shutdown(std::net::Shutdown::Read)?;
    pause("DRAINS_FOR");
    Ok(())
}
