//! A loopback port whose connections can all be cut.

use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

pub(crate) struct Listener {
    pub port: u16,
    accepted: Arc<Mutex<Vec<TcpStream>>>,
    is_closing: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Listener {
    pub fn start(mut serve: impl FnMut(TcpStream) + Send + 'static) -> Self {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("listen on loopback");
        let port = socket.local_addr().unwrap().port();
        let (accepted, is_closing) = (Arc::new(Mutex::new(Vec::new())), Arc::new(AtomicBool::new(false)));
        let (streams, stop) = (accepted.clone(), is_closing.clone());
        let thread = thread::spawn(move || {
            for stream in socket.incoming().take_while(|_| !stop.load(Ordering::SeqCst)).flatten() {
                _ = stream.set_nodelay(true);
                // Or else each connection that has ended would keep a descriptor.
                streams.lock().unwrap().retain(|open: &TcpStream| open.peer_addr().is_ok());
                streams.lock().unwrap().push(stream.try_clone().unwrap());
                serve(stream);
            }
        });
        Self { port, accepted, is_closing, thread: Some(thread) }
    }

    pub fn cut(&self) {
        for stream in self.accepted.lock().unwrap().drain(..) {
            _ = stream.shutdown(Shutdown::Both);
        }
    }

    pub fn close(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.is_closing.store(true, Ordering::SeqCst);
            // Only a connection wakes a thread that is accepting.
            if TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).is_ok() {
                _ = thread.join();
            }
            self.cut();
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.close();
    }
}
