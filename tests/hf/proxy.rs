//! A proxy on loopback that speaks SOCKS5 and HTTP's `CONNECT`, and leads every client to one server.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

pub struct Proxy {
    pub address: SocketAddr,
    clients: Arc<AtomicUsize>,
}

impl Proxy {
    /// With no server, it turns every client away.
    pub fn to(server: Option<SocketAddr>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), clients: Arc::default() };
        let clients = proxy.clients.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                clients.fetch_add(1, SeqCst);
                thread::spawn(move || relay(client, server));
            }
        });
        proxy
    }

    /// The connections since this was last asked.
    pub fn clients(&self) -> usize {
        self.clients.swap(0, SeqCst)
    }
}

fn read(client: &mut TcpStream, count: u8) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; count.into()];
    client.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn relay(mut client: TcpStream, server: Option<SocketAddr>) -> io::Result<()> {
    let mut head = read(&mut client, 2)?;
    if head[0] == 5 {
        read(&mut client, head[1])?;
        client.write_all(&[5, 0])?;
        let request = read(&mut client, 5)?;
        assert_eq!(request[3], 3, "the proxy is given a name to look up");
        read(&mut client, request[4] + 2)?;
        client.write_all(&[5, if server.is_some() { 0 } else { 2 }, 0, 1, 0, 0, 0, 0, 0, 0])?;
    } else {
        while !head.ends_with(b"\r\n\r\n") {
            head.extend(read(&mut client, 1)?);
        }
        write!(client, "HTTP/1.1 {}\r\n\r\n", if server.is_some() { "200 OK" } else { "407 Who" })?;
    }
    let Some(server) = server else { return Ok(()) };
    let server = TcpStream::connect(server)?;
    thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &client, &mut &server));
        io::copy(&mut &server, &mut &client)?;
        client.shutdown(Shutdown::Both)
    })
}
