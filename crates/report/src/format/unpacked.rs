//! A file's contents, a piece at a time, so that what is gzipped is never in memory whole.

use std::io::Read;

use flate2::bufread::MultiGzDecoder;

use crate::profile::Corrupt;

/// The most that a file may hold, unpacked.
pub const MAX_BYTES: u64 = 1 << 30;
const GZIP: [u8; 2] = [0x1f, 0x8b];
const PIECE_BYTES: u64 = 64 << 10;

pub(crate) fn pieces(file: &[u8]) -> impl Iterator<Item = Result<Vec<u8>, Corrupt>> {
    let contents: Box<dyn Read> =
        if file.starts_with(&GZIP) { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut contents = contents.take(MAX_BYTES + 1);
    std::iter::from_fn(move || {
        let mut piece = Vec::with_capacity(PIECE_BYTES as usize);
        match contents.by_ref().take(PIECE_BYTES).read_to_end(&mut piece) {
            Err(error) => Some(Err(Corrupt(format!("it is not a whole gzip file ({error})")))),
            Ok(_) if contents.limit() == 0 => Some(Err(Corrupt("it holds more than 1 GiB".into()))),
            Ok(0) => None,
            Ok(_) => Some(Ok(piece)),
        }
    })
}

/// UTF-8, or UTF-16 after a byte order mark.
pub(crate) fn text_pieces(file: &[u8]) -> impl Iterator<Item = Result<String, Corrupt>> {
    let mut decoder = encoding_rs::UTF_8.new_decoder();
    pieces(file).chain([Ok(Vec::new())]).map(move |piece| {
        let piece = piece?;
        let mut text = String::with_capacity(decoder.max_utf8_buffer_length(piece.len()).unwrap_or_default());
        let _ = decoder.decode_to_string(&piece, &mut text, piece.is_empty());
        if text.contains('\0') {
            return Err(Corrupt("it is neither a whole pprof file nor folded text".into()));
        }
        Ok(text)
    })
}
