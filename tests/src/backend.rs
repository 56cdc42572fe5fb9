//! What every host serves: a line with its name, the port and the source it saw, and then an echo.

use std::net::SocketAddr;
use std::sync::atomic::Ordering;

use socket2::{Socket, Type};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, UdpSocket};
use tokio::runtime::Runtime;

use crate::{Family, Host, sctp};

pub(crate) const PORTS: [u16; 2] = [8080, 8081];

pub(crate) fn greeting(name: &str, port: u16, source: SocketAddr) -> String {
    format!("{name} {port} {}\n", source.ip())
}

/// Serves TCP and UDP on `address` until the runtime is dropped.
pub(crate) fn serve(runtime: &Runtime, host: &Host, name: &'static str, address: SocketAddr) {
    let _context = runtime.enter();
    let datagrams = host.datagrams.clone();

    let listener = bound(host, address, Type::STREAM, 0);
    listener.listen(4096).expect("a listener");
    let listener = TcpListener::from_std(listener.into()).expect("a listener");
    tokio::spawn(async move {
        while let Ok((mut stream, source)) = listener.accept().await {
            tokio::spawn(async move {
                stream.set_nodelay(true)?;
                stream.write_all(greeting(name, address.port(), source).as_bytes()).await?;
                let (mut reader, mut writer) = stream.split();
                // Most connections send nothing, and need no buffer.
                reader.peek(&mut [0]).await?;
                tokio::io::copy_buf(&mut BufReader::with_capacity(1 << 17, reader), &mut writer).await
            });
        }
    });

    let socket = UdpSocket::from_std(bound(host, address, Type::DGRAM, 0).into()).expect("a socket");
    tokio::spawn(async move {
        let mut buffer = vec![0; 65536];
        while let Ok((length, source)) = socket.recv_from(&mut buffer).await {
            datagrams.fetch_add(1, Ordering::Relaxed);
            // Only a short datagram is greeted, so that the longest can be echoed whole. An empty one is one-way.
            let reply =
                if length < 64 { greeting(name, address.port(), source).into() } else { buffer[..length].to_vec() };
            if length > 0 {
                _ = socket.send_to(&reply, source).await;
            }
        }
    });
}

pub(crate) fn serve_sctp(runtime: &Runtime, host: &Host, family: Family) {
    let _context = runtime.enter();
    let name = host.name;
    let socket = bound(host, SocketAddr::new(host.addresses[family], 0), Type::RAW, sctp::PROTOCOL);
    let socket = UdpSocket::from_std(socket.into()).expect("a socket");
    tokio::spawn(async move {
        let mut buffer = [0; 2048];
        while let Ok((length, source)) = socket.recv_from(&mut buffer).await {
            if let Some(reply) = sctp::answer(family, &buffer[..length], |port| greeting(name, port, source)) {
                _ = socket.send_to(&reply, source).await;
            }
        }
    });
}

fn bound(host: &Host, address: SocketAddr, kind: Type, protocol: i32) -> Socket {
    let socket = host.socket(Family::of(address.ip()), kind, protocol);
    socket.set_nonblocking(true).expect("a socket");
    if address.is_ipv6() { socket.set_freebind_v6(true) } else { socket.set_freebind_v4(true) }.expect("a socket");
    socket.bind(&address.into()).unwrap_or_else(|error| panic!("{} cannot bind {address}: {error}", host.name));
    socket
}
