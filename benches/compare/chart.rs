//! The rates of a report as an SVG bar chart. Each workload has its own scale, from zero.

use std::fmt::Write;

use crate::report::{Row, Unit};

const WIDTH: u32 = 760;
const BARS_LEFT: f64 = 170.0;
const LONGEST_BAR: f64 = 460.0;
const LINE: u32 = 18;

pub fn draw(rows: &[Row]) -> String {
    let (mut shapes, mut y) = (String::new(), 0);
    let rates = |row: &&Row| row.medians.values().all(|sample| sample.unit == Unit::PerSecond);
    for row in rows.iter().filter(rates) {
        y += LINE + 10;
        let _ = writeln!(shapes, r#"<text x="12" y="{y}" font-weight="bold">{}</text>"#, row.name);
        let best = row.medians.values().map(|sample| sample.value).fold(0.0, f64::max);
        for (contender, sample) in &row.medians {
            y += LINE;
            let (top, width) = (y - 11, LONGEST_BAR * sample.value / best);
            let (name_x, figure_x) = (BARS_LEFT - 8.0, BARS_LEFT + width + 6.0);
            let (color, ratio) = match contender {
                it if it.is_stowq() => ("#0b6bcb", row.ratio(sample)),
                it if it.is_peer() => ("#d97706", None),
                _ => ("#b4b9c2", None),
            };
            let ratio = ratio.map_or(String::new(), |ratio| format!(" ({ratio:.1}×)"));
            let _ = writeln!(
                shapes,
                r#"<text x="{name_x}" y="{y}" text-anchor="end">{contender}</text>
<rect x="{BARS_LEFT}" y="{top}" width="{width:.1}" height="13" fill="{color}"/>
<text x="{figure_x:.1}" y="{y}">{sample}{ratio}</text>"#
            );
        }
    }
    let height = y + LINE;
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="12" fill="#1f2328">
<title>Messages a second, and the ratio to the better of Redis and Valkey</title>
<rect width="100%" height="100%" fill="#fff"/>
{shapes}</svg>
"##
    )
}
