//! Results as Markdown.

use std::fmt;

pub struct Table {
    headings: Vec<String>,
    rows: Vec<String>,
}

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        Self { headings: headings.iter().map(|&heading| heading.into()).collect(), rows: Vec::new() }
    }

    /// Also shows the row at once, as progress.
    pub fn add(&mut self, label: String, mut cells: Vec<String>) {
        cells.resize(self.headings.len() - 1, String::new());
        eprintln!("{label}: {}", cells.join("  "));
        self.rows.push(format!("| {label} | {} |", cells.join(" | ")));
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.rows.is_empty() {
            return Ok(());
        }
        let alignments = "--:|".repeat(self.headings.len() - 1);
        writeln!(f, "\n| {} |\n|---|{alignments}\n{}", self.headings.join(" | "), self.rows.join("\n"))
    }
}
