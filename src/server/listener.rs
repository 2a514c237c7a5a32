//! Accepting connections.

use std::{net::SocketAddr, time::Duration};

use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::model::{Error, Result};

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
}

impl Listener {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(4096)?;
            Ok(Self { address: socket.local_addr()?, socket })
        };
        bind().map_err(Error::in_file(format_args!("listening on {address}")))
    }

    /// The next connection. A failure, such as running out of descriptors, is waited out.
    pub async fn accept(&self) -> TcpStream {
        loop {
            match self
                .socket
                .accept()
                .await
                .and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream))
            {
                Ok(stream) => return stream,
                Err(error) => {
                    tracing::warn!(%error, address = %self.address, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}
