//! Directory descriptors and `*at` operations, which follow no symlink and survive a rename.

use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::check_errno;
use super::parallel::HelperThreads;
use os::*;
#[cfg(target_os = "linux")]
pub(super) use os::{NOFOLLOW, SEARCH};

#[cfg(target_os = "linux")]
mod os {
    use std::ffi::c_int;

    const ARM: bool = cfg!(target_arch = "aarch64");
    pub type Mode = u32;
    pub const CREATE_NEW: c_int = 0o1 | 0o100 | 0o200;
    pub const NONBLOCK: c_int = 0o4000;
    pub const DIRECTORY: c_int = if ARM { 0o40000 } else { 0o200000 };
    pub const NOFOLLOW: c_int = if ARM { 0o100000 } else { 0o400000 };
    pub const CLOEXEC: c_int = 0o2000000;
    /// `O_PATH`, which does not require read permission.
    pub const SEARCH: c_int = 0o10000000;
    pub const AT_CWD: c_int = -100;
    pub const AT_NOFOLLOW: c_int = 0x100;
    pub const AT_REMOVEDIR: c_int = 0x200;
    pub const NAME_IN_DIRENT: usize = 19;

    #[repr(C)]
    #[derive(Default)]
    pub struct RawStat {
        pub device: u64,
        pub inode: u64,
        #[cfg(target_arch = "x86_64")]
        _links: u64,
        pub mode: Mode,
        #[cfg(not(target_arch = "x86_64"))]
        _links: u32,
        pub uid: u32,
        pub gid: u32,
        _rdev_and_padding: [u32; if cfg!(target_arch = "x86_64") { 3 } else { 4 }],
        pub size: u64,
        _blocks: [i64; 2],
        pub accessed: [i64; 2],
        pub modified: [i64; 2],
        pub changed: [i64; 2],
        _reserved: [i64; 3],
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use std::ffi::c_int;

    pub type Mode = u16;
    pub const CREATE_NEW: c_int = 0x1 | 0x200 | 0x800;
    pub const NONBLOCK: c_int = 0x4;
    pub const DIRECTORY: c_int = 0x10_0000;
    pub const NOFOLLOW: c_int = 0x100;
    pub const CLOEXEC: c_int = 0x100_0000;
    pub const SEARCH: c_int = 0x4000_0000;
    pub const AT_CWD: c_int = -2;
    pub const AT_NOFOLLOW: c_int = 0x20;
    pub const AT_REMOVEDIR: c_int = 0x80;
    pub const NAME_IN_DIRENT: usize = 21;

    #[repr(C)]
    #[derive(Default)]
    pub struct RawStat {
        pub device: u32,
        pub mode: Mode,
        _links: u16,
        pub inode: u64,
        pub uid: u32,
        pub gid: u32,
        _rdev: i64,
        pub accessed: [i64; 2],
        pub modified: [i64; 2],
        pub changed: [i64; 2],
        _born: [i64; 2],
        pub size: u64,
        _rest: [i64; 5],
    }
}

unsafe extern "C" {
    fn openat(dir: c_int, name: *const c_char, flags: c_int, ...) -> c_int;
    fn mkdirat(dir: c_int, name: *const c_char, mode: Mode) -> c_int;
    fn unlinkat(dir: c_int, name: *const c_char, flags: c_int) -> c_int;
    fn renameat(dir: c_int, name: *const c_char, to: c_int, new: *const c_char) -> c_int;
    fn linkat(
        dir: c_int,
        name: *const c_char,
        to: c_int,
        new: *const c_char,
        flags: c_int,
    ) -> c_int;
    fn faccessat(dir: c_int, name: *const c_char, mode: c_int, flags: c_int) -> c_int;
    fn symlinkat(target: *const c_char, dir: c_int, name: *const c_char) -> c_int;
    fn readlinkat(dir: c_int, name: *const c_char, into: *mut u8, size: usize) -> isize;
    fn fchmodat(dir: c_int, name: *const c_char, mode: Mode, flags: c_int) -> c_int;
    #[cfg_attr(all(target_os = "macos", target_arch = "x86_64"), link_name = "fstatat$INODE64")]
    fn fstatat(dir: c_int, name: *const c_char, into: *mut RawStat, flags: c_int) -> c_int;
    #[cfg_attr(all(target_os = "macos", target_arch = "x86_64"), link_name = "fdopendir$INODE64")]
    fn fdopendir(fd: c_int) -> *mut c_void;
    #[cfg_attr(all(target_os = "macos", target_arch = "x86_64"), link_name = "readdir$INODE64")]
    fn readdir(stream: *mut c_void) -> *const c_char;
    #[cfg_attr(all(target_os = "macos", target_arch = "x86_64"), link_name = "fstat$INODE64")]
    fn fstat(fd: c_int, into: *mut RawStat) -> c_int;
    fn closedir(stream: *mut c_void) -> c_int;
    #[cfg_attr(target_os = "linux", link_name = "__errno_location")]
    #[cfg_attr(not(target_os = "linux"), link_name = "__error")]
    fn errno() -> *mut c_int;
}

/// The maximum number of directories open during a removal. Deeper subtrees are moved up.
const MAX_OPEN_DEPTH: usize = 32;
/// A directory with this many entries left to remove is shared with helper threads.
const MIN_SHARED_REMOVALS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileType {
    File,
    Directory,
    Symlink,
    /// A socket, a FIFO or a device.
    Other,
}

/// The result of `lstat`. Times are nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub file_type: FileType,
    /// The permission bits, with setuid, setgid and sticky.
    pub mode: u32,
    /// The device and the inode.
    pub id: (u64, u64),
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub atime: i64,
    pub mtime: i64,
    pub ctime: i64,
}

/// Ignores the access time, which reading the entry can alter.
impl PartialEq for Stat {
    fn eq(&self, other: &Self) -> bool {
        let get_key = |it: &Self| (it.file_type, it.mode, it.id, it.size, it.mtime, it.ctime);
        get_key(self) == get_key(other)
    }
}

impl Stat {
    /// Returns the status of the open `file`.
    pub fn from_file(file: &File) -> io::Result<Self> {
        let mut raw = RawStat::default();
        // SAFETY: `raw` is as large as `struct stat`.
        check_errno(unsafe { fstat(file.as_raw_fd(), &mut raw) })?;
        Ok(raw.into())
    }
}

impl From<RawStat> for Stat {
    fn from(raw: RawStat) -> Self {
        let nanos = |[seconds, nanos]: [i64; 2]| {
            seconds.saturating_mul(1_000_000_000).saturating_add(nanos)
        };
        let kind = match raw.mode & 0o170000 {
            0o100000 => FileType::File,
            0o040000 => FileType::Directory,
            0o120000 => FileType::Symlink,
            _ => FileType::Other,
        };
        Self {
            file_type: kind,
            mode: (raw.mode & 0o7777) as _,
            id: (raw.device as _, raw.inode),
            uid: raw.uid,
            gid: raw.gid,
            size: raw.size,
            atime: nanos(raw.accessed),
            mtime: nanos(raw.modified),
            ctime: nanos(raw.changed),
        }
    }
}

pub(super) fn to_c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    CString::new(text.as_ref().as_bytes())
        .map_err(|_| io::Error::new(ErrorKind::InvalidInput, "a name or value contains a NUL byte"))
}

fn open_relative(dir: c_int, name: &OsStr, flags: c_int, mode: c_uint) -> io::Result<File> {
    let name = to_c_string(name)?;
    // SAFETY: the name is a live C string, and nothing else owns the new descriptor.
    unsafe {
        Ok(File::from_raw_fd(check_errno(openat(dir, name.as_ptr(), flags | CLOEXEC, mode))?))
    }
}

/// An open directory. Each `name` parameter is one entry of it; symlinks are never followed.
#[derive(Debug)]
pub struct Dir(File);

impl Dir {
    /// Opens the trusted `path`, following symlinks.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::open_at(AT_CWD, path.as_os_str(), 0)
    }

    fn open_at(dir: c_int, name: &OsStr, flags: c_int) -> io::Result<Self> {
        match open_relative(dir, name, DIRECTORY | flags, 0) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                open_relative(dir, name, DIRECTORY | SEARCH | flags, 0).map_err(|_| error).map(Self)
            }
            opened => opened.map(Self),
        }
    }

    /// Returns the directory as a file, for reading or setting its mode and times.
    pub fn as_file(&self) -> &File {
        &self.0
    }

    fn as_raw_fd(&self) -> c_int {
        self.0.as_raw_fd()
    }

    pub fn open_directory(&self, name: &OsStr) -> io::Result<Self> {
        Self::open_at(self.as_raw_fd(), name, NOFOLLOW)
    }

    /// Opens the file `name` for reading. It does not block if `name` is a FIFO.
    pub fn open_file(&self, name: &OsStr) -> io::Result<File> {
        open_relative(self.as_raw_fd(), name, NOFOLLOW | NONBLOCK, 0)
    }

    /// Opens the existing file `name` for writing.
    pub fn open_for_writing(&self, name: &OsStr) -> io::Result<File> {
        open_relative(self.as_raw_fd(), name, 1 | NOFOLLOW | NONBLOCK, 0)
    }

    /// Creates the file `name` with mode 0600. Fails if it exists.
    pub fn create_file(&self, name: &OsStr) -> io::Result<File> {
        self.create_file_with_mode(name, 0o600)
    }

    /// Creates a file that must not exist, and opens it for writing. The umask applies to `mode`.
    pub fn create_file_with_mode(&self, name: &OsStr, mode: u32) -> io::Result<File> {
        open_relative(self.as_raw_fd(), name, CREATE_NEW, mode)
    }

    pub fn create_directory(&self, name: &OsStr, mode: u32) -> io::Result<()> {
        let name = to_c_string(name)?;
        // SAFETY: the name is a live C string.
        check_errno(unsafe { mkdirat(self.as_raw_fd(), name.as_ptr(), mode as Mode) }).map(drop)
    }

    pub fn create_symlink(&self, name: &OsStr, target: &Path) -> io::Result<()> {
        let (name, target) = (to_c_string(name)?, to_c_string(target)?);
        // SAFETY: both are live C strings.
        check_errno(unsafe { symlinkat(target.as_ptr(), self.as_raw_fd(), name.as_ptr()) })
            .map(drop)
    }

    pub fn read_link(&self, name: &OsStr) -> io::Result<PathBuf> {
        let (name, mut target) = (to_c_string(name)?, vec![0; 4096]);
        // SAFETY: the name is a live C string, and the size is the buffer's.
        let length =
            unsafe { readlinkat(self.as_raw_fd(), name.as_ptr(), target.as_mut_ptr(), 4096) };
        target.truncate(check_errno(length)? as usize);
        Ok(OsString::from_vec(target).into())
    }

    pub fn rename_entry(&self, name: &OsStr, to: &Self, new: &OsStr) -> io::Result<()> {
        let (name, new) = (to_c_string(name)?, to_c_string(new)?);
        // SAFETY: both are live C strings.
        check_errno(unsafe {
            renameat(self.as_raw_fd(), name.as_ptr(), to.as_raw_fd(), new.as_ptr())
        })
        .map(drop)
    }

    /// Creates `new_name` in this directory as a hard link to `name`.
    pub fn create_hard_link(&self, name: &OsStr, new_name: &OsStr) -> io::Result<()> {
        let (name, new_name, fd) = (to_c_string(name)?, to_c_string(new_name)?, self.as_raw_fd());
        // SAFETY: both are live C strings.
        check_errno(unsafe { linkat(fd, name.as_ptr(), fd, new_name.as_ptr(), 0) }).map(drop)
    }

    /// Fails unless this process has all of `permissions` on `name`: 4 read, 2 write, 1 execute.
    pub fn check_access(&self, name: &OsStr, permissions: c_int) -> io::Result<()> {
        let name = to_c_string(name)?;
        // SAFETY: the name is a live C string.
        check_errno(unsafe { faccessat(self.as_raw_fd(), name.as_ptr(), permissions, 0) }).map(drop)
    }

    pub fn stat_entry(&self, name: &OsStr) -> io::Result<Stat> {
        let (name, mut raw) = (to_c_string(name)?, RawStat::default());
        // SAFETY: the name is a live C string, and `raw` is as large as `struct stat`.
        check_errno(unsafe { fstatat(self.as_raw_fd(), name.as_ptr(), &mut raw, AT_NOFOLLOW) })?;
        Ok(raw.into())
    }

    pub fn set_mode(&self, name: &OsStr, mode: u32) -> io::Result<()> {
        let c_name = to_c_string(name)?;
        // SAFETY: the name is a live C string.
        let set =
            |flags| unsafe { fchmodat(self.as_raw_fd(), c_name.as_ptr(), mode as Mode, flags) };
        match check_errno(set(AT_NOFOLLOW)) {
            // The C library needs /proc for `AT_SYMLINK_NOFOLLOW`; old versions lack the flag.
            Err(_) if self.stat_entry(name)?.file_type != FileType::Symlink => {
                check_errno(set(0)).map(drop)
            }
            result => result.map(drop),
        }
    }

    /// Returns the names of the entries, unsorted and without `.` and `..`.
    pub fn list_names(&self) -> io::Result<Vec<OsString>> {
        let fd = open_relative(self.as_raw_fd(), ".".as_ref(), DIRECTORY, 0)?.into_raw_fd();
        let mut names = Vec::new();
        // SAFETY: the stream owns `fd` and is closed once. An entry holds a C string at this
        // offset, and lasts until the next call.
        unsafe {
            let stream = fdopendir(fd);
            if stream.is_null() {
                let error = io::Error::last_os_error();
                drop(File::from_raw_fd(fd));
                return Err(error);
            }
            let error_number = loop {
                *errno() = 0;
                let entry = readdir(stream);
                if entry.is_null() {
                    break *errno();
                }
                let name = CStr::from_ptr(entry.add(NAME_IN_DIRENT)).to_bytes();
                if name != b"." && name != b".." {
                    names.push(OsStr::from_bytes(name).into());
                }
            };
            closedir(stream);
            if error_number == 0 {
                Ok(names)
            } else {
                Err(io::Error::from_raw_os_error(error_number))
            }
        }
    }

    fn unlink_entry(&self, name: &OsStr, flags: c_int) -> io::Result<()> {
        let name = to_c_string(name)?;
        // SAFETY: the name is a live C string.
        match check_errno(unsafe { unlinkat(self.as_raw_fd(), name.as_ptr(), flags) }) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Removes `name` recursively, regardless of depth and permissions.
    /// A missing entry is not an error.
    pub fn remove_entry(&self, name: &OsStr) -> io::Result<()> {
        self.remove_recursively(name, None, 0, &HelperThreads::default())
    }

    fn remove_recursively(
        &self,
        name: &OsStr,
        root: Option<&Self>,
        depth: usize,
        helpers: &HelperThreads,
    ) -> io::Result<()> {
        let Err(error) = self.unlink_entry(name, 0) else { return Ok(()) };
        if self.unlink_entry(name, AT_REMOVEDIR).is_ok() {
            return Ok(());
        }
        let stat = self.stat_entry(name)?;
        if stat.file_type != FileType::Directory {
            return Err(error);
        }
        if stat.mode & 0o700 != 0o700 {
            self.set_mode(name, 0o700)?;
        }
        if let Some(root) = root.filter(|_| depth > MAX_OPEN_DEPTH) {
            return self.rename_entry(
                name,
                root,
                format!("{:x}", super::random::generate_u128()).as_ref(),
            );
        }
        let directory = self.open_directory(name)?;
        loop {
            let names = directory.list_names()?;
            let remove = |index: usize| {
                directory.remove_recursively(
                    &names[index],
                    root.or(Some(&directory)),
                    depth + 1,
                    helpers,
                )
            };
            helpers.for_each_index(names.len(), MIN_SHARED_REMOVALS, &remove)?;
            match self.unlink_entry(name, AT_REMOVEDIR) {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty && !names.is_empty() => {
                }
                removed => return removed,
            }
        }
    }
}

/// Removes `path` recursively, like [`Dir::remove_entry`].
pub fn remove_path(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    match Dir::open(parent) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        parent => parent?.remove_entry(name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    fn create_test_directory() -> (PathBuf, Dir) {
        let path =
            std::env::temp_dir().join(format!("heddle-{:x}", crate::sys::random::generate_u128()));
        fs::create_dir(&path).unwrap();
        (path.clone(), Dir::open(&path).unwrap())
    }

    #[test]
    fn stat_agrees_with_std() {
        let (path, dir) = create_test_directory();
        fs::write(path.join("f"), "12345").unwrap();
        let (actual, std) =
            (dir.stat_entry("f".as_ref()).unwrap(), fs::metadata(path.join("f")).unwrap());
        assert_eq!(
            (actual.file_type, actual.size, actual.id),
            (FileType::File, 5, (std.dev(), std.ino()))
        );
        assert_eq!(actual.mode, std.mode() & 0o7777);
        assert_eq!(actual.ctime, std.ctime() * 1_000_000_000 + std.ctime_nsec());
        remove_path(&path).unwrap();
    }

    #[test]
    fn removal_follows_no_symlink_and_handles_any_depth_or_mode() {
        let ((path, mut dir), (other, _)) = (create_test_directory(), create_test_directory());
        fs::write(other.join("canary"), "").unwrap();
        dir.create_symlink("link".as_ref(), &other).unwrap();
        for _ in 0..500 {
            dir.create_directory("d".as_ref(), 0o700).unwrap();
            let inner = dir.open_directory("d".as_ref()).unwrap();
            dir.set_mode(".".as_ref(), 0).unwrap();
            dir = inner;
        }
        remove_path(&path).unwrap();
        assert!(!path.exists() && other.join("canary").exists());
        remove_path(&other).unwrap();
    }
}
