//! Random bytes from the kernel, without `/dev/urandom`.

use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};

unsafe extern "C" {
    fn getentropy(buffer: *mut u8, length: usize) -> c_int;
}

pub fn generate_u128() -> u128 {
    let mut bytes = [0; 16];
    // SAFETY: the buffer is live and shorter than the call's limit of 256 bytes.
    if unsafe { getentropy(bytes.as_mut_ptr(), bytes.len()) } == 0 {
        return u128::from_ne_bytes(bytes);
    }
    // Kernels before 3.17 lack `getrandom`; std seeds `RandomState` from another source there.
    let half = || u128::from(RandomState::new().hash_one(0));
    half() << 64 | half()
}
