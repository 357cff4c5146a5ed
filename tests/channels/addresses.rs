//! Addresses as people type them, and what binding and connecting make of them.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV6, ToSocketAddrs};
use std::path::Path;

use netloop::codec::Raw;
use netloop::{Address, Client, Server};

use crate::probe::*;

#[test]
fn a_bare_port_is_every_interface_and_connects_to_this_host() {
    let group = group_of(1);
    for text in [":0", "*:0", " : 0\r\n"] {
        let bound = address_of(&resolve(Server::new(&group).bind(text, |_| (Raw, Echo))).unwrap());
        assert!(bound.ip().is_unspecified());
        assert_echoes(connect((Ipv4Addr::LOCALHOST, bound.port()).into()), b"4");
        if cfg!(epoll) && has_ipv6() {
            assert_echoes(connect((Ipv6Addr::LOCALHOST, bound.port()).into()), b"6");
        }
    }
    let only_v4 = serve_echo(Server::new(&group));
    resolve(Client::new(&group).connect(format!(":{}", only_v4.port()), || (Raw, Echo))).unwrap();
}

#[test]
fn a_zone_names_an_interface() {
    let interfaces = nix::net::if_::if_nameindex().unwrap();
    let interface = interfaces.iter().next().unwrap();
    let (name, index) = (interface.name().to_str().unwrap(), interface.index());
    let expected = Address::from(SocketAddrV6::new("fe80::1".parse().unwrap(), 80, 0, index));
    assert_eq!(Address::from(format!("[FE80::1%{name}]:80")), expected);
    assert_eq!(Address::from(format!("[fe80::1%{index}]:80")), expected);
    assert_eq!(Address::from((&*format!("fe80::1%{name}"), 80)), expected);
    assert_eq!(Address::from(("[::1]", 80)), Address::from(("::1", 80)));
}

#[test]
fn what_is_no_address_is_explained_and_not_looked_up() {
    let group = group_of(1);
    for (address, cause) in [
        (Address::from("[fe80::1%nowhere0]:80"), "nowhere0"),
        ("::1:80".into(), "[ADDRESS]:PORT"),
        ("http://localhost:80".into(), "HOST:PORT"),
        ("8080".into(), "HOST:PORT"),
        (Path::new("a\0b").into(), "NUL"),
        (Path::new("").into(), "empty"),
    ] {
        let bound = resolve(Server::new(&group).bind(&address, |_| (Raw, Echo))).unwrap_err();
        let connected = resolve(Client::new(&group).connect(&address, || (Raw, Echo))).unwrap_err();
        for error in [bound, connected] {
            assert!(
                error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause),
                "{error}"
            );
        }
    }
}

#[test]
fn every_address_of_a_name_is_bound_at_one_port() {
    let group = group_of(2);
    for server in [Server::new(&group), Server::new(&group).per_loop()] {
        let listener = resolve(server.bind("localhost:0", |_| (Raw, Echo))).unwrap();
        let all = ("localhost", address_of(&listener).port()).to_socket_addrs().unwrap();
        for address in all.filter(|it| it.is_ipv4() || has_ipv6()) {
            assert!(listener.local_addresses().contains(&address.into()));
            assert_echoes(connect(address), b"hi");
        }
    }
}

#[test]
fn a_socket_that_has_connected_to_itself_is_refused_and_leaves_the_port_free() {
    let (group, address) =
        (group_of(1), std::net::TcpListener::bind(ANY_PORT).unwrap().local_addr().unwrap());
    // The kernel picks that port by chance, once in some thousands of tries.
    let options =
        defaults().configure_socket(move |fd| socket2::SockRef::from(&fd).bind(&address.into()));
    assert!(
        resolve(Client::new(&group).options(options).connect(address, || (Raw, Echo))).is_err()
    );
    wait_until("the port is free", || std::net::TcpListener::bind(address).is_ok());
}
