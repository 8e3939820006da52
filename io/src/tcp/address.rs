//! Addresses as users write them, and which of them plain TCP may use.

use std::net::SocketAddr;

/// Checks the form of an address without resolving it.
pub(super) fn parse(text: &str) -> Result<Address, String> {
    let text = text.trim();
    if let Ok(literal) = text.parse() {
        return Ok(Address::Literal(literal));
    }
    let is_name = |host: &str| {
        host.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._".contains(&c))
            && host.bytes().any(|c| !c.is_ascii_digit() && c != b'.')
    };
    match text.rsplit_once(':').map(|(host, port)| (host, port.parse())) {
        Some((host, Ok(port))) if is_name(host) => Ok(Address::Name(host.to_owned(), port)),
        _ => Err(format!("{text:?} is not an address: write HOST:PORT, as in 127.0.0.1:7001 or [::1]:7001")),
    }
}

/// Parses an address that will be dialled, and checks that it may be.
pub(super) fn parse_peer(text: &str, beyond_loopback: bool) -> Result<Address, String> {
    match parse(text)? {
        address if address.port() == 0 => Err(format!("{address} can't be dialled, as its port is 0")),
        Address::Literal(literal) => permit(literal, beyond_loopback).map(Address::Literal),
        name => Ok(name),
    }
}

/// Refuses an address other than loopback unless the user has allowed it or set up TLS, since whoever
/// reaches a plain port can take locks and write data.
pub(super) fn permit(address: SocketAddr, beyond_loopback: bool) -> Result<SocketAddr, String> {
    if beyond_loopback || address.ip().to_canonical().is_loopback() {
        return Ok(address);
    }
    Err(format!(
        "{address} is not a loopback address, and plain TCP lets in anyone who can reach it; \
         set up TLS with Tcp::tls, or call Tcp::allow_plaintext if the network is trusted"
    ))
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Address {
    Literal(SocketAddr),
    Name(String, u16),
}

impl Address {
    fn port(&self) -> u16 {
        match self {
            Self::Literal(literal) => literal.port(),
            Self::Name(_, port) => *port,
        }
    }

    /// Looks the name up, which may block for a long time.
    pub(super) fn resolve(&self) -> std::io::Result<Vec<SocketAddr>> {
        match self {
            Self::Literal(literal) => Ok(vec![*literal]),
            Self::Name(host, port) => {
                Ok(std::net::ToSocketAddrs::to_socket_addrs(&(&**host, *port))?.collect())
            }
        }
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Literal(literal) => literal.fmt(f),
            Self::Name(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

/// These open no socket, so they can name addresses that aren't ours.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_tcp_beyond_loopback_must_be_asked_for() {
        for text in ["127.0.0.1:1", "127.8.9.1:1", "[::1]:1", "[::ffff:127.0.0.1]:1", " 127.0.0.1:1\r\n"] {
            assert!(parse_peer(text, false).is_ok(), "{text}");
        }
        for text in ["192.0.2.1:1", "0.0.0.0:1", "[::]:1", "[2001:db8::1]:1", "[::ffff:192.0.2.1]:1"] {
            assert!(parse_peer(text, false).unwrap_err().contains("allow_plaintext"), "{text}");
            assert!(parse_peer(text, true).is_ok(), "{text}");
        }
    }

    #[test]
    fn names_pass_unresolved_and_nonsense_does_not() {
        assert_eq!(parse_peer("Db-0.example:7001", false), Ok(Address::Name("Db-0.example".into(), 7001)));
        for text in [
            "",
            "a",
            ":1",
            "a:",
            "a:0",
            "a:65536",
            "::1:7001",
            "1.2.3:1",
            "300.1.1.1:1",
            "tcp://a:1",
            "a b:1",
        ] {
            assert!(parse_peer(text, true).is_err(), "{text}");
        }
    }
}
