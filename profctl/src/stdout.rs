//! Standard output.

use std::io::{self, BufWriter, ErrorKind, Write};

/// Not a `dyn Write`, since a large output is made of many millions of small pieces.
pub(crate) type Buffered<'a> = BufWriter<&'a mut dyn Write>;

pub(crate) fn buffered(
    out: &mut dyn Write,
    write: impl FnOnce(&mut Buffered) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, out);
    write(&mut out).and_then(|()| out.flush())
}

pub(crate) fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    print_buffered(|out| write(out))
}

/// Writes to standard output. A reader that stops early, such as `head`, is not an error.
pub(crate) fn print_buffered(write: impl FnOnce(&mut Buffered) -> io::Result<()>) -> anyhow::Result<()> {
    match buffered(&mut io::stdout().lock(), write) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            anyhow::bail!("cannot write the output: {error}")
        }
        _ => Ok(()),
    }
}
