//! How far an exporter has got. This is a stored format.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::file::Window;
use crate::{Error, Result};

pub(crate) const SUFFIX: &str = ".cursor";
const VERSION: u32 = 1;

/// A window's place in the order of writing, which no jump of the clock upsets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub file: u64,
    pub id: i64,
}

impl Position {
    /// Whether it has come to a sum's parts, and not yet the sum. Those parts are kept, so a sum
    /// that has none left is one of which nothing was exported.
    pub(crate) fn is_amid(self, file: u64, sum: &Window) -> bool {
        self.file == file
            && sum.summed.as_ref().is_some_and(|ids| (*ids.start() - 1..sum.id).contains(&self.id))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// That of the last window that is dealt with.
    pub position: Position,
    /// The server in use, and what its tables are known by.
    pub server: String,
    pub tables: u64,
    /// Windows up to here went to other tables.
    pub moved_at: Position,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

impl Cursor {
    /// An exporter that has none begins with the oldest window.
    pub fn load(folder: &Path, exporter: &str) -> Result<Self> {
        let path = folder.join(format!("{exporter}{SUFFIX}"));
        let text = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            text => text?,
        };
        let Versioned::<serde_json::Value> { version, content } =
            serde_json::from_slice(&text).map_err(|_| Error::Damaged)?;
        if version > VERSION {
            return Err(Error::Newer(path, version));
        }
        serde_json::from_value(content).map_err(|_| Error::Damaged)
    }

    /// All of it or none.
    pub fn save(&self, folder: &Path, exporter: &str) -> Result<()> {
        let path = folder.join(format!("{exporter}{SUFFIX}"));
        let draft = path.with_extension("draft");
        let text = serde_json::to_vec(&Versioned { version: VERSION, content: self });
        let mut file = File::create(&draft)?;
        file.write_all(&text.map_err(std::io::Error::other)?)?;
        file.sync_all()?;
        std::fs::rename(draft, path)?;
        Ok(File::open(folder)?.sync_all()?)
    }
}
