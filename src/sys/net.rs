//! Name lookup in the static binary, and listening sockets.

/// Restricts glibc to its built-in host name sources, `/etc/hosts` and DNS. Any other module in
/// `nsswitch.conf` would be loaded from the machine, and can crash a static binary.
pub fn use_builtin_lookups() {
    #[cfg(all(target_os = "linux", target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};

        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        static ONCE: std::sync::Once = std::sync::Once::new();
        // SAFETY: both strings are static C strings, and `ONCE` blocks concurrent lookups.
        ONCE.call_once(|| unsafe {
            __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr());
        });
    }
}

/// Sets the length of the queue of unaccepted connections, which std fixes at 128.
pub fn set_listen_backlog(listener: &std::net::TcpListener, backlog: usize) {
    use std::ffi::c_int;
    use std::os::fd::AsRawFd;

    unsafe extern "C" {
        fn listen(socket: c_int, backlog: c_int) -> c_int;
    }
    // SAFETY: the descriptor is open, and the call takes no pointers.
    unsafe { listen(listener.as_raw_fd(), backlog.try_into().unwrap_or(c_int::MAX)) };
}
