//! Faults in receiving and sending datagrams.

use std::io;
use std::net::UdpSocket;
use std::sync::mpsc::{self, Receiver, Sender};

use netloop::{DatagramHandler, DatagramSocket, Packet};
use nix::errno::Errno::*;

use crate::common::{PATIENCE, ms};
use crate::observer::Fault::Fail;
use crate::rig::{Rig, assert_explains, fault_test};

const RECEIVE: &str = if cfg!(mmsg) { "recvmmsg" } else { "recvmsg" };

/// Answers the datagram `[n]` with `n` numbered ones.
struct Counter(Sender<io::Error>);

impl DatagramHandler for Counter {
    fn on_packet(
        &mut self,
        socket: &mut DatagramSocket,
        _: &mut (),
        packet: Packet,
    ) -> io::Result<()> {
        (0..packet.data[0]).try_for_each(|number| socket.send_to(&[number; 10], packet.from))
    }

    fn on_error(&mut self, _: &mut DatagramSocket, _: &mut (), error: &io::Error) {
        _ = self.0.send(io::Error::new(error.kind(), error.to_string()));
    }
}

fn serve(rig: &Rig) -> (UdpSocket, Receiver<io::Error>) {
    let (report, errors) = mpsc::channel();
    let address = rig.on_loop(|cx| {
        let id = cx.bind_datagram("127.0.0.1:0", Counter(report)).unwrap();
        cx.datagram(id).unwrap().local_address().unwrap().socket_addr().unwrap()
    });
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.connect(address).unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    (client, errors)
}

fn assert_receives(client: &UdpSocket, count: u8) {
    for number in 0..count {
        let mut buffer = [0; 100];
        let len = client.recv(&mut buffer).unwrap();
        assert_eq!(buffer[..len], [number; 10]);
    }
}

fn assert_counts(client: &UdpSocket, count: u8) {
    client.send(&[count]).unwrap();
    assert_receives(client, count);
}

#[test]
fn passing_faults_lose_and_repeat_no_datagram() {
    fault_test(|rig| {
        let (client, errors) = serve(rig);
        for errno in [EINTR, EAGAIN] {
            rig.with_fault(RECEIVE, Fail(errno), 3, || assert_counts(&client, 2));
        }
        for errno in [EINTR, EAGAIN, ENOBUFS, ENOMEM] {
            rig.with_fault("sendto", Fail(errno), 3, || assert_counts(&client, 1));
            let burst = if cfg!(udp_gso) { "sendmsg" } else { "sendto" };
            rig.with_fault(burst, Fail(errno), 3, || assert_counts(&client, 8));
        }
        assert!(errors.try_recv().is_err());
    });
}

#[test]
fn a_failed_receive_is_reported_and_the_socket_goes_on() {
    fault_test(|rig| {
        let (client, errors) = serve(rig);
        for errno in [ENOMEM, ENOBUFS, ECONNREFUSED] {
            rig.with_fault(RECEIVE, Fail(errno), 1, || assert_counts(&client, 1));
            assert_explains(&errors.recv_timeout(PATIENCE).unwrap(), "receive a datagram", errno);
        }
    });
}

#[test]
fn a_failed_send_drops_only_its_datagram_and_names_the_peer() {
    fault_test(|rig| {
        let (client, errors) = serve(rig);
        for errno in [EPERM, ENETUNREACH, EMSGSIZE] {
            let error = rig.with_fault("sendto", Fail(errno), 2, || {
                client.send(&[1]).unwrap();
                errors.recv_timeout(PATIENCE).unwrap()
            });
            assert_explains(
                &error,
                &format!("send a datagram to {}", client.local_addr().unwrap()),
                errno,
            );
            assert_counts(&client, 3);
        }
    });
}

#[test]
fn an_earlier_datagrams_error_is_told_and_costs_no_other() {
    fault_test(|rig| {
        let (client, errors) = serve(rig);
        let burst = if cfg!(udp_gso) { "sendmsg" } else { "sendto" };
        for errno in [ECONNREFUSED, EMSGSIZE, ENETUNREACH, EHOSTDOWN, EACCES, EPROTO] {
            for (call, count) in [("sendto", 1), (burst, 8)] {
                rig.with_fault(call, Fail(errno), 1, || assert_counts(&client, count));
                assert_explains(&errors.recv_timeout(PATIENCE).unwrap(), "send a datagram", errno);
            }
        }
    });
}

#[test]
#[cfg(udp_gso)]
fn a_bad_address_does_not_turn_segmentation_off() {
    fault_test(|rig| {
        let (client, errors) = serve(rig);
        for call in ["sendmsg", "sendto"] {
            rig.observer.inject(call, Fail(EINVAL), crate::rig::ALWAYS);
        }
        client.send(&[2]).unwrap();
        (0..2).for_each(|_| drop(errors.recv_timeout(PATIENCE).unwrap()));
        rig.observer.heal();
        rig.with_fault("sendmsg", Fail(EINTR), 1, || assert_counts(&client, 8));
    });
}

#[test]
fn a_socket_that_takes_nothing_does_not_spin() {
    fault_test(|rig| {
        let (client, _errors) = serve(rig);
        for errno in [ENOBUFS, EAGAIN] {
            rig.assert_backs_off("sendto", errno, ms(5), || client.send(&[1]).unwrap());
            assert_receives(&client, 1);
        }
    });
}

#[test]
#[cfg(udp_gso)]
fn refused_segmentation_falls_back_to_plain_sends_for_good() {
    fault_test(|rig| {
        for errno in [EIO, EINVAL, ENOSYS, EPERM] {
            let (client, errors) = serve(rig);
            rig.observer.inject("sendmsg", Fail(errno), crate::rig::ALWAYS);
            (0..3).for_each(|_| assert_counts(&client, 8));
            assert_eq!(rig.observer.heal(), 2, "it is tried again once, and then never");
            assert!(errors.try_recv().is_err());
        }
    });
}

#[test]
#[cfg(udp_gso)]
fn a_kernel_that_knows_no_segmentation_is_never_asked_for_it() {
    fault_test(|rig| {
        let (client, _errors) = rig.with_fault("getsockopt", Fail(ENOPROTOOPT), 1, || serve(rig));
        assert_counts(&client, 8);
        assert!(!rig.observer.calls().contains(&"sendmsg"));
    });
}

#[test]
#[cfg(mmsg)]
fn datagrams_arrive_where_batched_receive_is_forbidden() {
    fault_test(|rig| {
        for errno in [ENOSYS, EPERM] {
            let (client, errors) = serve(rig);
            rig.observer.inject("recvmmsg", Fail(errno), crate::rig::ALWAYS);
            assert_counts(&client, 2);
            assert!(rig.observer.heal() > 0 && errors.try_recv().is_err());
        }
    });
}
