//! A shared resource that remembers the highest token that it has seen, and refuses lower ones.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use entente::FencingToken;

pub(crate) fn start() -> io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    thread::spawn(move || -> io::Result<()> {
        let mut highest = 0;
        loop {
            let (mut writer, mut bytes) = (listener.accept()?.0, [0; 8]);
            if writer.read_exact(&mut bytes).is_ok() {
                let token = u64::from_be_bytes(bytes);
                highest = highest.max(token);
                writer.write_all(if token == highest { b"accepted" } else { b"refused" })?;
            }
        }
    });
    Ok(address)
}

/// Writes under `token`, and returns the resource's answer.
pub(crate) fn write(address: &str, token: FencingToken) -> io::Result<String> {
    let mut resource = TcpStream::connect(address)?;
    resource.write_all(&token.get().to_be_bytes())?;
    io::read_to_string(resource)
}
