//! gRPC calls on one HTTP/2 connection, and as much of protobuf as they need.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use entente::protocol::wait::block_for;
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};

use crate::process::{address, connect};

/// Clones share the connection, as the clients in one process of etcd's own library do.
#[derive(Clone)]
pub(super) struct Channel {
    requests: SendRequest<Bytes>,
    port: u16,
}

impl Channel {
    pub(super) fn open(port: u16) -> Result<Self> {
        let socket = connect(port)?;
        socket.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let (requests, connection) = runtime.block_on(async {
            anyhow::Ok(h2::client::handshake(tokio::net::TcpStream::from_std(socket)?).await?)
        })?;
        std::thread::spawn(move || runtime.block_on(connection));
        Ok(Self { requests, port })
    }

    async fn begin(&self, method: &str) -> Result<(ResponseFuture, SendStream<Bytes>)> {
        let request = http::Request::post(format!("http://{}/{method}", address(self.port)))
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .body(())?;
        Ok(self.requests.clone().ready().await?.send_request(request, false)?)
    }

    /// Opens a call in which each message gets one answer. It sends the first.
    pub(super) fn stream(&self, method: &str, first: &Message, timeout: Duration) -> Result<Stream> {
        let exchange = async {
            let (response, mut requests) = self.begin(method).await?;
            requests.send_data(first.frame(), false)?;
            Ok(Stream { requests, answers: response.await?.into_body() })
        };
        block_for(exchange, timeout).with_context(|| format!("{method} timed out"))?
    }

    pub(super) fn call(&self, method: &str, message: Message, timeout: Duration) -> Result<Message> {
        let exchange = async {
            let (response, mut stream) = self.begin(method).await?;
            stream.send_data(message.frame(), true)?;
            let ((head, mut body), mut frame) = (response.await?.into_parts(), Vec::new());
            while let Some(data) = body.data().await.transpose()? {
                body.flow_control().release_capacity(data.len())?;
                frame.extend(data);
            }
            let trailers = body.trailers().await?.unwrap_or(head.headers);
            match frame.get(5..) {
                Some(answer) if trailers.get("grpc-status").is_some_and(|it| it == "0") => {
                    Ok(Message(answer.into()))
                }
                _ => bail!("{method} failed: {:?}", trailers.get("grpc-message")),
            }
        };
        block_for(exchange, timeout).with_context(|| format!("{method} timed out"))?
    }
}

/// A call that stays open.
pub(super) struct Stream {
    requests: SendStream<Bytes>,
    answers: RecvStream,
}

impl Stream {
    pub(super) fn send(&mut self, message: &Message) -> Result<()> {
        Ok(self.requests.send_data(message.frame(), false)?)
    }

    /// Waits for the next answer, and drops it.
    pub(super) fn await_answer(&mut self, timeout: Duration) -> Result<()> {
        let data =
            block_for(self.answers.data(), timeout).context("no answer")?.context("the call has ended")??;
        Ok(self.answers.flow_control().release_capacity(data.len())?)
    }
}

/// An encoded message whose fields are numbers and byte strings, with numbers below 16.
#[derive(Default)]
pub(super) struct Message(Vec<u8>);

impl Message {
    /// It says that the message isn't compressed, and how long it is.
    fn frame(&self) -> Bytes {
        [&[0], &(self.0.len() as u32).to_be_bytes()[..], &self.0].concat().into()
    }

    pub(super) fn with_number(mut self, field: u8, number: u64) -> Self {
        self.0.push(field << 3);
        self.varint(number)
    }

    pub(super) fn with_bytes(mut self, field: u8, bytes: &[u8]) -> Self {
        self.0.push(field << 3 | 2);
        self = self.varint(bytes.len() as u64);
        self.0.extend(bytes);
        self
    }

    pub(super) fn with_message(self, field: u8, message: Self) -> Self {
        self.with_bytes(field, &message.0)
    }

    /// Postcard's varints are protobuf's.
    fn varint(self, number: u64) -> Self {
        Self(postcard::to_extend(&number, self.0).expect("a vector has room"))
    }

    /// A field that is left out is zero, or empty.
    fn field(&self, wanted: u8) -> Result<(u64, &[u8])> {
        let mut rest = &self.0[..];
        while !rest.is_empty() {
            let ((tag, number), after) = postcard::take_from_bytes::<(u64, u64)>(rest)?;
            let length = if tag & 7 == 2 { number as usize } else { 0 };
            let (bytes, after) = after.split_at_checked(length).context("a field is cut short")?;
            if tag >> 3 == u64::from(wanted) {
                return Ok((number, bytes));
            }
            rest = after;
        }
        Ok((0, &[]))
    }

    pub(super) fn number(&self, field: u8) -> Result<u64> {
        Ok(self.field(field)?.0)
    }

    pub(super) fn bytes(&self, field: u8) -> Result<&[u8]> {
        Ok(self.field(field)?.1)
    }

    pub(super) fn message(&self, field: u8) -> Result<Self> {
        Ok(Self(self.bytes(field)?.into()))
    }
}
