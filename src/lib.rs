//! An epoll/kqueue reactor with Netty's event-loop model.
