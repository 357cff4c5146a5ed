//! A model of kqueue(2) on Linux.
