//! Faults in accepting, connecting, receiving and sending.

use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;

use netloop::codec::Raw;
use netloop::{Client, CloseReason};
use nix::errno::Errno::*;

use crate::common::{PATIENCE, assert_echoes, connect, ms, open_fds, random_bytes, resolve};
use crate::observer::Fault::{Fail, Short};
use crate::rig::*;

const ACCEPT: &str = if cfg!(atomic_flags) { "accept4" } else { "accept" };

#[test]
fn a_receive_that_is_interrupted_empty_or_short_loses_nothing() {
    fault_test(|rig| {
        let client = connect(rig.serve(ECHO));
        for fault in [RETRIED[0], RETRIED[1], Short(1), Short(1001)] {
            rig.with_fault("recvfrom", fault, 20, || {
                assert_echoes_in_bulk(&client, &random_bytes(1, 100_000))
            });
        }
    });
}

#[test]
fn a_send_that_is_refused_for_now_or_short_loses_nothing() {
    fault_test(|rig| {
        let client = connect(rig.serve(ECHO));
        // A small write is queued, and a large one is sent at once.
        for (fault, len) in PASSING_SEND_FAULTS.into_iter().flat_map(|f| [(f, 2000), (f, 300_000)])
        {
            rig.with_fault("sendto", fault, 4, || {
                assert_echoes_in_bulk(&client, &random_bytes(2, len))
            });
        }
    });
}

#[test]
fn a_gathered_send_resumes_where_it_stopped() {
    fault_test(|rig| {
        let client = connect(rig.serve(|ch, data| {
            ch.write_with(|output| {
                data.chunks(300).for_each(|part| output.put_shared(part.to_vec()));
                Ok(())
            })
        }));
        for fault in PASSING_SEND_FAULTS.into_iter().chain([Short(300)]) {
            rig.with_fault("sendmsg", fault, 5, || {
                assert_echoes_in_bulk(&client, &random_bytes(3, 10_000))
            });
        }
    });
}

#[test]
fn a_failed_transfer_closes_only_its_channel_and_says_why() {
    fault_test(|rig| {
        let address = rig.serve(ECHO);
        let bystander = connect(address);
        assert_echoes(&bystander, b"before");
        let receives =
            [ENOMEM, ENOBUFS, ECONNRESET, ETIMEDOUT].map(|e| ("recvfrom", "receive from", e, 1));
        let sends = [(EPIPE, 1), (ECONNRESET, 20_000), (EPERM, 1), (ENOSPC, 20_000)]
            .map(|(errno, len)| ("sendto", "send to", errno, len));
        for (call, operation, errno, len) in receives.into_iter().chain(sends) {
            let (before, mut client) = (open_fds(), connect(address));
            rig.with_fault(call, Fail(errno), 1, || {
                client.write_all(&vec![7; len]).unwrap();
                rig.assert_fails(&format!("{operation} {}", client.local_addr().unwrap()), errno);
            });
            let end = client.read(&mut [0]).map_err(|error| error.kind());
            assert_eq!(
                end,
                Err(io::ErrorKind::ConnectionReset),
                "a cut stream must not look whole"
            );
            drop(client);
            assert_echoes(&bystander, b"after");
            assert_eq!(open_fds(), before);
        }
    });
}

#[test]
fn a_lasting_lack_of_buffers_does_not_spin() {
    fault_test(|rig| {
        let mut client = connect(rig.serve(ECHO));
        rig.assert_backs_off("sendto", ENOBUFS, ms(5), || client.write_all(b"held").unwrap());
        let mut reply = [0; 4];
        client.read_exact(&mut reply).unwrap();
        assert_eq!(&reply, b"held");
    });
}

#[test]
fn a_close_still_flushes_through_faults() {
    fault_test(|rig| {
        let address = rig.serve(|ch, _| ch.write(&random_bytes(4, 5000)).map(|()| ch.close()));
        for fault in PASSING_SEND_FAULTS {
            let (mut client, mut reply) = (connect(address), Vec::new());
            rig.with_fault("sendto", fault, 3, || {
                client.write_all(b"?").unwrap();
                client.read_to_end(&mut reply).unwrap();
            });
            drop(client);
            assert!(reply == random_bytes(4, 5000));
            assert!(matches!(rig.next_close(), CloseReason::Finished));
        }
    });
}

#[test]
fn a_failed_half_close_is_reported() {
    fault_test(|rig| {
        let mut client = connect(rig.serve(|ch, _| {
            ch.shutdown_output();
            Ok(())
        }));
        rig.with_fault("shutdown", Fail(ENOBUFS), 1, || {
            client.write_all(b"?").unwrap();
            rig.assert_fails(&client.local_addr().unwrap().to_string(), ENOBUFS);
        });
    });
}

#[test]
fn a_descriptor_crosses_a_unix_stream_once_despite_faults() {
    fault_test(|rig| {
        let receives = [RETRIED[0], RETRIED[1], Short(1)].map(|fault| ("recvmsg", fault));
        for (call, fault) in
            PASSING_SEND_FAULTS.map(|fault| ("sendmsg", fault)).into_iter().chain(receives)
        {
            let ((near, far), (mut reader, writer)) =
                (UnixStream::pair().unwrap(), io::pipe().unwrap());
            let mut pipes = Vec::new();
            // Copies the stream into each descriptor that has come with it.
            let copy = move |ch: &mut netloop::Channel, data: &[u8]| {
                pipes.extend(std::iter::from_fn(|| ch.take_fd().ok()).map(io::PipeWriter::from));
                pipes.iter_mut().try_for_each(|pipe| pipe.write_all(data))
            };
            let (sender, receiver) =
                (Probe(ECHO, rig.closes.clone()), Probe(copy, rig.closes.clone()));
            rig.with_fault(call, fault, 3, || {
                rig.on_loop(|cx| {
                    let options = netloop::ChannelOptions::new().receive_fds(true);
                    cx.register_with(far, &options, Raw, receiver).unwrap();
                    let id = cx.register(near, Raw, sender).unwrap();
                    let mut ch = cx.channel(id).unwrap();
                    ch.write_fd(b"carrier", writer).unwrap();
                    ch.close();
                });
                (0..2).for_each(|_| assert!(matches!(rig.next_close(), CloseReason::Finished)));
            });
            let mut copied = String::new();
            reader.read_to_string(&mut copied).unwrap();
            assert_eq!(copied, "carrier");
        }
    });
}

#[test]
fn a_listener_outlives_any_failed_accept() {
    fault_test(|rig| {
        let address = rig.serve(ECHO);
        for errno in [EINTR, EAGAIN, ECONNABORTED, EPROTO, EMFILE, ENFILE, ENOMEM, ENOBUFS, EPERM] {
            rig.with_fault(ACCEPT, Fail(errno), 2, || assert_echoes(connect(address), b"served"));
        }
    });
}

#[test]
fn a_listener_out_of_descriptors_rests_warns_once_and_recovers() {
    fault_test(|rig| {
        crate::common::logged();
        let address = rig.serve(ECHO);
        let established = connect(address);
        assert_echoes(&established, b"before");
        let waiting = rig.assert_backs_off(ACCEPT, EMFILE, ms(10), || {
            let waiting = connect(address);
            assert_echoes(&established, b"meanwhile");
            waiting
        });
        assert_echoes(waiting, b"at last");
        let mut warnings = crate::common::logged();
        warnings.retain(|line| line.contains("cannot accept"));
        assert!(
            matches!(&warnings[..], [only] if only.contains(&format!("{address}"))),
            "{warnings:?}"
        );
    });
}

#[test]
fn a_connect_that_cannot_start_names_the_address_and_the_cause() {
    fault_test(|rig| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let sockets = [EMFILE, ENFILE, ENOMEM, ENOBUFS].map(|errno| ("socket", errno));
        let connects = [EAGAIN, EADDRNOTAVAIL, ENETUNREACH, EPERM].map(|errno| ("connect", errno));
        for (call, errno) in sockets.into_iter().chain(connects) {
            let (probe, operation) =
                (Probe(ECHO, rig.closes.clone()), format!("connect to {address}"));
            let connect = || resolve(Client::new(&rig.group).connect(address, || (Raw, probe)));
            assert_explains(
                &rig.with_fault(call, Fail(errno), 1, connect).unwrap_err(),
                &operation,
                errno,
            );
            rig.assert_fails(&operation, errno);
        }
    });
}

// The BSDs say so by another error.
#[cfg(epoll)]
#[test]
fn a_busy_unix_listener_is_tried_again() {
    fault_test(|rig| {
        let path = std::env::temp_dir().join(format!("netloop-busy-{}", std::process::id()));
        let (listener, probe) = (
            std::os::unix::net::UnixListener::bind(&path).unwrap(),
            Probe(ECHO, rig.closes.clone()),
        );
        let connect = || Client::new(&rig.group).connect(&path, || (Raw, probe));
        let connected = resolve(rig.assert_backs_off("connect", EAGAIN, ms(5), connect));
        std::fs::remove_file(&path).unwrap();
        connected.unwrap();
        let peer = listener.accept().unwrap().0;
        peer.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_echoes(&peer, b"connected");
        peer.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(matches!(rig.next_close(), CloseReason::Finished));
    });
}

#[test]
fn a_write_of_which_a_part_has_gone_out_is_not_refused() {
    fault_test(|rig| {
        let (written, outcome) = std::sync::mpsc::channel();
        let mut client = connect(rig.serve(move |ch, _| {
            let more_than_one_send = ch.write_with(|output| {
                (0..300).for_each(|_| output.put_shared(vec![1; 256]));
                Ok(())
            });
            written.send(more_than_one_send.is_ok()).unwrap();
            Ok(())
        }));
        rig.observer.inject("sendmsg", Fail(EHOSTUNREACH), 1..2);
        client.write_all(b"x").unwrap();
        assert!(outcome.recv_timeout(PATIENCE).unwrap());
        rig.assert_fails("send to", EHOSTUNREACH);
    });
}
