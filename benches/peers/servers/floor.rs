//! The fewest system calls that do the work. These trust the client, and may block on it.

use std::io::{Read, Write};
use std::net::TcpStream;

use netloop::Trigger;
use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, splice};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use slab::Slab;

use super::{BUFFER_BYTES, FILE_BYTES, cached_file, listen, upstream};
use crate::Result;

/// One receive and one send for each message.
pub fn echo(trigger: Trigger, spins: bool) -> Result {
    const LISTENER: u64 = u64::MAX;
    let (listener, epoll) = (listen()?, Epoll::new(EpollCreateFlags::empty())?);
    epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
    let (mut events, mut buffer) = ([EpollEvent::empty(); 1024], vec![0; BUFFER_BYTES]);
    let timeout = if spins { EpollTimeout::ZERO } else { EpollTimeout::NONE };
    let (mut streams, mut flags) = (Slab::new(), EpollFlags::EPOLLIN);
    flags.set(EpollFlags::EPOLLET, trigger == Trigger::Edge);
    loop {
        let count = epoll.wait(&mut events, timeout)?;
        for key in events[..count].iter().map(EpollEvent::data) {
            if key == LISTENER {
                let key = streams.insert(listener.accept()?.0);
                epoll.add(&streams[key], EpollEvent::new(flags, key as u64))?;
            } else if let Ok(count @ 1..) = streams[key as usize].read(&mut buffer) {
                streams[key as usize].write_all(&buffer[..count])?;
            } else {
                streams.remove(key as usize);
            }
        }
    }
}

/// Serves the first connection, and then waits to be killed.
fn serve_one(serve: impl FnOnce(&TcpStream) -> Result) -> Result {
    let listener = listen()?;
    listener.set_nonblocking(false)?;
    serve(&listener.accept()?.0)?;
    Ok(listener.accept().map(drop)?)
}

pub fn file() -> Result {
    let file = cached_file()?;
    serve_one(|mut stream| {
        while stream.read(&mut [0])? == 1 {
            let mut offset = 0;
            while let left @ 1.. = FILE_BYTES - offset as usize {
                nix::sys::sendfile::sendfile(stream, &file, Some(&mut offset), left)?;
            }
        }
        Ok(())
    })
}

pub fn relay() -> Result {
    const PIPE_BYTES: usize = 1 << 20;
    serve_one(|from| {
        let (to, (reader, writer)) = (TcpStream::connect(upstream()?)?, std::io::pipe()?);
        to.set_nodelay(true)?;
        fcntl(&writer, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES as i32))?;
        let flags = SpliceFFlags::empty();
        while let mut held @ 1.. = splice(from, None, &writer, None, PIPE_BYTES, flags)? {
            while held > 0 {
                held -= splice(&reader, None, &to, None, held, flags)?;
            }
        }
        Ok(())
    })
}
