//! Readers and writers of file formats. They take bytes and return values.

pub mod elf;
pub mod document;
pub mod archive;
pub mod template;
pub mod number;
pub mod schema;
