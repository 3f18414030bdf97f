//! A flame graph as an SVG file, with its root at the top. In a browser it zooms and searches.

use std::io::{self, Write};

use html_escape::encode_text;

use super::names::{cut, file_or_module};
use crate::flame::Flame;
use crate::text::{place, printable};

const SCRIPT: &str = include_str!("flamegraph.js");
const STYLE: &str = "text{font:12px ui-monospace,Menlo,Consolas,monospace;fill:#1b1f27;pointer-events:none}\
#boxes svg,.button{cursor:pointer;pointer-events:all}#boxes rect{stroke:#fff;stroke-width:.6}\
#boxes svg:hover rect{stroke:#000;stroke-width:2}.dim{opacity:.25}.button{fill:#1558c0}";
const ROW: usize = 18;
const TOP: usize = 50;
/// Text is cut to what a box could show on a screen of this many characters. The box clips the rest.
const CHARACTERS: f64 = 520.0;

/// XML allows neither of these, even escaped.
fn text(text: &str) -> String {
    encode_text(&printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")).into()
}

pub fn write(out: &mut impl Write, flame: &Flame, title: &str) -> io::Result<()> {
    let boxes = flame.boxes(None);
    let height = TOP + ROW * (boxes.iter().map(|each| each.depth).max().unwrap_or(0) + 2);
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="100%" height="{height}"><style>{STYLE}</style>"#
    )?;
    writeln!(
        out,
        r##"<rect width="100%" height="100%" fill="#fff"/><text x="8" y="18">{}</text>"##,
        text(title)
    )?;
    writeln!(out, r#"<text id="search" class="button" x="99%" y="38" text-anchor="end">Search</text>"#)?;
    for ((meaning, colour), left) in flame.legend(&boxes).into_iter().zip((8..).step_by(84)) {
        write!(out, r#"<rect x="{left}" y="28" width="12" height="12" fill="{colour}"/>"#)?;
        writeln!(out, r#"<text x="{}" y="38">{meaning}</text>"#, left + 16)?;
    }
    writeln!(out, r#"<g id="boxes">"#)?;
    for each in &boxes {
        let (left, width, top) = (each.left * 100.0, each.width * 100.0, TOP + ROW * each.depth);
        let name = text(&cut(each.name(), (each.width * CHARACTERS).max(120.0) as usize));
        let place = each
            .label
            .as_ref()
            .map(|row| place(file_or_module(&row.file, &row.module), row.line))
            .unwrap_or_default();
        let amounts = flame.describe(each);
        write!(out, r#"<svg x="{left:.4}%" y="{top}" width="{width:.4}%" height="{ROW}">"#)?;
        write!(out, "<title>{}\n{}\n{amounts}</title>", text(each.name()), text(&place))?;
        writeln!(
            out,
            r#"<rect width="100%" height="100%" fill="{}"/><text x="4" y="13">{name}</text></svg>"#,
            each.colour()
        )?;
    }
    writeln!(out, "</g><script><![CDATA[\n{SCRIPT}]]></script></svg>")
}
