//! The man pages' texts, against the command line and the file's parser.

use clap::{CommandFactory, Parser};

use super::man::{self, CONFIG_PAGE, TEXTS};
use super::markup::{self, Block};
use crate::cli::Cli;
use crate::config;

fn examples(text: &str) -> Vec<String> {
    let blocks = markup::parse(text).into_iter().flat_map(|section| section.blocks);
    let example = |block| match block {
        Block::Example(lines) => Some(lines.join("\n")),
        _ => None,
    };
    blocks.filter_map(example).collect()
}

/// The words of each call of `ipoibd` in a shell script.
fn calls(script: &str) -> Vec<Vec<String>> {
    let script = script.replace("\\\n", " ");
    let words = |command: &str| -> Vec<_> {
        command.split_whitespace().skip_while(|&word| word == "sudo").map(String::from).collect()
    };
    let commands = script.split(['\n', '|', '&', '>']).map(words);
    commands.filter(|words| words.first().is_some_and(|program| program == "ipoibd")).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || "`,".contains(c))
}

#[test]
fn each_command_has_its_sections_and_exit_statuses() {
    let commands = man::commands(Cli::command());
    assert_eq!(commands.len() + 1, TEXTS.len(), "each command needs a text, and each text a page");
    for name in commands.iter().map(clap::Command::get_name) {
        let mut sections = markup::parse(man::text(name).unwrap());
        assert!(sections.iter().all(|section| !section.blocks.is_empty()), "{name}");
        sections.retain(|section| section.heading != "ENVIRONMENT");
        let headings: Vec<_> = sections.iter().map(|section| section.heading).collect();
        assert_eq!(
            headings,
            ["DESCRIPTION", "FILES", "EXIT STATUS", "EXAMPLES", "SEE ALSO"],
            "{name}"
        );
        let statuses = sections[2].blocks.iter().filter_map(|block| match block {
            Block::Entry { term, .. } => Some(*term),
            _ => None,
        });
        assert_eq!(statuses.collect::<Vec<_>>(), ["`0`", "`1`", "`2`"], "{name}");
    }
}

#[test]
fn each_example_parses_and_each_command_has_one() {
    for &(name, text) in TEXTS.iter().filter(|(name, _)| *name != CONFIG_PAGE) {
        let calls: Vec<_> = examples(text).iter().flat_map(|script| calls(script)).collect();
        for call in &calls {
            Cli::try_parse_from(call).unwrap_or_else(|error| panic!("{call:?} in {name}: {error}"));
        }
        assert!(calls.iter().any(|call| call[..2].iter().any(|word| word == name)), "{name}");
    }
}

#[test]
fn each_example_of_a_file_is_read_with_no_warning() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ipoibd.toml");
    let files = examples(man::text(CONFIG_PAGE).unwrap());
    assert!(!files.is_empty());
    for file in files {
        std::fs::write(&path, &file).unwrap();
        let warnings = config::warnings(&config::read(&path).unwrap().interfaces);
        assert!(warnings.is_empty(), "{file}: {warnings:?}");
    }
}

#[test]
fn each_flag_and_page_that_a_text_names_exists() {
    let commands = man::commands(Cli::command());
    let pages = man::pages(Cli::command(), "").unwrap();
    let config_text = man::config_text().unwrap();
    for (name, text) in TEXTS.iter().copied().chain([(CONFIG_PAGE, config_text.as_str())]) {
        let own = if name == CONFIG_PAGE { "run" } else { name };
        let command = commands.iter().find(|command| command.get_name() == own).unwrap();
        for flag in text.split("`--").skip(1).filter_map(|rest| words(rest).next()) {
            let exists = command.get_arguments().any(|own| own.get_long() == Some(flag));
            assert!(exists, "{name} names --{flag}");
        }
        let references = words(text).filter_map(|word| word.split_once(')')?.0.split_once('('));
        for (title, section) in references.filter(|(title, _)| title.starts_with("ipoibd")) {
            let file = format!("{title}.{section}");
            assert!(pages.iter().any(|(own, _)| *own == file), "{name} names {file}");
        }
        for page in words(text).filter_map(|word| word.strip_prefix("/usr/share/doc/ipoibd/docs/"))
        {
            let docs = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs");
            assert!(docs.join(page).is_file(), "{name} names {page}");
        }
    }
}

#[test]
fn the_files_page_has_every_key_with_its_type_and_default() {
    let text = man::config_text().unwrap();
    for key in config::key_help().into_iter().flat_map(|(_, keys)| keys) {
        assert!(text.contains(&format!("\n- `{}` ({}): ", key.name, key.kind)), "{}", key.name);
    }
    let entry = |name| text.lines().find(|line| line.starts_with(name)).unwrap();
    assert!(entry("- `workers` (integer)").ends_with("Default: `1`. Flag: `--workers`."));
    assert!(entry("- `routes` (list of tables)").ends_with("Default: none."));
}

#[test]
fn text_that_roff_would_obey_is_escaped() {
    let text = "# A B\n\nUse `-x`\n.so it's\n\n- `t`: one\n  two\n\n```sh\na \\\n# b\n\n'c'\n```\n";
    let roff = markup::parse(text)[0].to_roff();
    let expected = r#".SH "A B"
Use \fB\-x\fR
\&.so it\*(Aqs
.TP
\fBt\fR
one
two
.PP
.RS 4
.nf
a \\
# b

\*(Aqc\*(Aq
.fi
.RE
"#;
    assert!(roff.ends_with(expected), "{roff}");
}
