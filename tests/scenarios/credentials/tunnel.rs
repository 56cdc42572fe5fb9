//! A proxy that leads to the lab's API server, whatever it is asked for, and notes what that was.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use hyper_openssl::SslStream;
use hyper_util::rt::TokioIo;
use lab::certificates::Draft;
use openssl::ssl::{Ssl, SslContext, SslMethod};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

use crate::support::*;

const SOCKS: u8 = 5;
const TLS_HANDSHAKE: u8 = 22;

/// Speaks SOCKS5 with a password, and HTTP's CONNECT with or without TLS, all on one port.
pub struct Tunnel {
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<String>>>,
    _runtime: Runtime,
}

impl Tunnel {
    pub fn start(lab: &Lab<'_>, family: Family) -> Self {
        let (host, server) = (lab.elsewhere.addresses[family], SocketAddr::new(lab.elsewhere.addresses[V4], 6443));
        let own = Draft::server(&host.to_string()).signed_by(&lab.api.authorities.root);
        let mut tls = SslContext::builder(SslMethod::tls_server()).unwrap();
        tls.set_certificate(&own.certificate).and_then(|()| tls.set_private_key(&own.key)).unwrap();
        let (runtime, listener) = lab.elsewhere.within(|| {
            let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
            let listener = runtime.block_on(TcpListener::bind((host, 0))).unwrap();
            (runtime, listener)
        });
        let (address, requests) = (listener.local_addr().unwrap(), Arc::<Mutex<Vec<String>>>::default());
        let (noted, tls) = (requests.clone(), tls.build());
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(serve(client, tls.clone(), server, noted.clone()));
            }
        });
        Self { address, requests, _runtime: runtime }
    }

    /// Those since the last call, each as its protocol, target and login.
    pub fn requests(&self) -> Vec<String> {
        let mut requests = std::mem::take(&mut *self.requests.lock());
        requests.dedup();
        requests
    }
}

trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

async fn serve(
    client: TcpStream,
    tls: SslContext,
    server: SocketAddr,
    noted: Arc<Mutex<Vec<String>>>,
) -> io::Result<()> {
    let mut first = [0];
    client.peek(&mut first).await?;
    let (protocol, mut client): (_, Box<dyn Duplex>) = match first[0] {
        SOCKS => ("socks5", Box::new(client)),
        TLS_HANDSHAKE => {
            let mut client = SslStream::new(Ssl::new(&tls)?, TokioIo::new(client))?;
            Pin::new(&mut client).accept().await.map_err(io::Error::other)?;
            ("https", Box::new(TokioIo::new(client)))
        }
        _ => ("http", Box::new(client)),
    };
    let request = if first[0] == SOCKS { socks(&mut client).await? } else { connect(&mut client).await? };
    noted.lock().push(format!("{protocol} {request}"));
    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await.map(drop)
}

async fn connect(client: &mut impl Duplex) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(client.read_u8().await?.into());
    }
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    let login = head.lines().find_map(|line| line.strip_prefix("Proxy-Authorization: Basic ")).unwrap_or_default();
    let login = String::from_utf8_lossy(&openssl::base64::decode_block(login)?).into_owned();
    Ok(format!("{} {login}", head.split(' ').nth(1).unwrap_or_default()))
}

/// Takes only a host name as the target.
async fn socks(client: &mut impl Duplex) -> io::Result<String> {
    let _methods = counted(client, 1).await?;
    client.write_all(&[SOCKS, 2]).await?;
    let (user, password) = (counted(client, 1).await?, counted(client, 0).await?);
    client.write_all(&[1, 0]).await?;
    let (host, port) = (counted(client, 4).await?, client.read_u16().await?);
    client.write_all(&[SOCKS, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    Ok(format!("{host}:{port} {user}:{password}"))
}

/// Passes over `skipped` bytes, and reads a length and that much text.
async fn counted(client: &mut impl Duplex, skipped: usize) -> io::Result<String> {
    client.read_exact(&mut vec![0; skipped]).await?;
    let mut text = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut text).await?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}
