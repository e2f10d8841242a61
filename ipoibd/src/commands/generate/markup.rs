//! The little of Markdown that the man pages' texts use, and its roff.
//!
//! A text has `# HEADING` lines, paragraphs, fenced examples, and entries of the form
//! `- term: text`. Words in backquotes become bold.

use clap_mangen::roff::{Inline, Roff, bold, roman};

const FENCE: &str = "```";

pub struct Section<'a> {
    pub heading: &'a str,
    pub blocks: Vec<Block<'a>>,
}

pub enum Block<'a> {
    Paragraph(Vec<&'a str>),
    Entry { term: &'a str, lines: Vec<&'a str> },
    Example(Vec<&'a str>),
}

pub fn parse(text: &str) -> Vec<Section<'_>> {
    let mut sections: Vec<Section<'_>> = Vec::new();
    let mut lines = text.lines().peekable();
    while let Some(line) = lines.next() {
        let mut with_rest = |first| {
            let continues = |line: &&str| !line.is_empty() && !line.starts_with("- ");
            let rest = std::iter::from_fn(|| lines.next_if(continues)).map(str::trim_start);
            [first].into_iter().chain(rest).collect()
        };
        let block = if line.is_empty() {
            continue;
        } else if let Some(heading) = line.strip_prefix("# ") {
            sections.push(Section { heading, blocks: Vec::new() });
            continue;
        } else if line.starts_with(FENCE) {
            Block::Example(lines.by_ref().take_while(|&line| line != FENCE).collect())
        } else if let Some((term, first)) = line.strip_prefix("- ").and_then(|l| l.split_once(": "))
        {
            Block::Entry { term, lines: with_rest(first) }
        } else {
            Block::Paragraph(with_rest(line))
        };
        if let Some(section) = sections.last_mut() {
            section.blocks.push(block);
        }
    }
    sections
}

impl Section<'_> {
    pub fn to_roff(&self) -> String {
        let mut roff = Roff::new();
        roff.control("SH", [self.heading]);
        for (index, block) in self.blocks.iter().enumerate() {
            match block {
                Block::Paragraph(lines) => {
                    if index > 0 {
                        roff.control("PP", []);
                    }
                    roff.text(styled(&lines.join("\n")));
                }
                Block::Entry { term, lines } => {
                    roff.control("TP", []).text(styled(term)).text(styled(&lines.join("\n")));
                }
                Block::Example(lines) => {
                    roff.control("PP", []).control("RS", ["4"]).control("nf", []);
                    roff.text([roman(lines.join("\n"))]).control("fi", []).control("RE", []);
                }
            }
        }
        roff.render()
    }
}

fn styled(text: &str) -> Vec<Inline> {
    let parts = text.split('`').enumerate().filter(|(_, part)| !part.is_empty());
    parts.map(|(index, part)| if index % 2 == 0 { roman(part) } else { bold(part) }).collect()
}
