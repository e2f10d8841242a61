//! The man pages. The options come from the command line's definition, the keys from the parser's
//! tables, and the rest from the texts in `ipoibd/man`.

use anyhow::{Context, Result};
use clap::Command;
use clap::builder::PossibleValue;
use clap_mangen::Man;

use super::markup::{self, Section};
use crate::config::{self, KeyHelp};

pub const CONFIG_PAGE: &str = "ipoibd.toml";

macro_rules! texts {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../../man/", $name, ".md")))),*]
    };
}

/// A command's text has the command's name.
pub const TEXTS: &[(&str, &str)] = texts! {
    "ipoibd" "ipoibd.toml" "run" "demo" "status" "groups" "neighbours" "stats" "join" "wait"
    "reload" "add" "remove" "doctor" "diagnose" "capture" "check-config" "import"
    "takeover" "handback" "selftest"
};

/// The name and the roff of each file.
pub fn pages(program: Command, date: &str) -> Result<Vec<(String, String)>> {
    let mut pages = Vec::new();
    for command in commands(program) {
        let title = command.get_display_name().unwrap_or(command.get_name());
        pages.push(page(title, 8, date, &command_body(&command)?));
    }
    let body: String = markup::parse(&config_text()?).iter().map(Section::to_roff).collect();
    pages.push(page(CONFIG_PAGE, 5, date, &body));
    Ok(pages)
}

/// The program, and each command that its help lists.
pub fn commands(program: Command) -> Vec<Command> {
    let mut program = program.disable_help_subcommand(true);
    program.build();
    let listed = program.get_subcommands().filter(|command| !command.is_hide_set());
    listed.chain([&program]).cloned().collect()
}

pub fn text(name: &str) -> Result<&'static str> {
    let found = TEXTS.iter().find(|(own, _)| *own == name).map(|(_, text)| *text);
    found.with_context(|| format!("{name} has no text: write ipoibd/man/{name}.md, and list it"))
}

fn page(title: &str, section: u8, date: &str, body: &str) -> (String, String) {
    let (heading, version) = (title.to_uppercase(), env!("CARGO_PKG_VERSION"));
    // A hyphenated flag or path could be neither searched for nor copied.
    let head = format!(".TH {heading} {section} \"{date}\" \"ipoibd {version}\"\n.nh\n.ad l\n");
    (format!("{title}.{section}"), head + body)
}

fn command_body(command: &Command) -> Result<String> {
    let man = Man::new(as_in_help(command.clone())).section("8");
    let sections = markup::parse(text(command.get_name())?);
    let (description, rest) = sections.split_first().context("a page's text is empty")?;
    let mut roff = Vec::new();
    man.render_name_section(&mut roff)?;
    man.render_synopsis_section(&mut roff)?;
    roff.extend(description.to_roff().bytes());
    man.render_options_section(&mut roff)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut roff)?;
    }
    roff.extend(rest.iter().flat_map(|section| section.to_roff().into_bytes()));
    Ok(String::from_utf8(roff)?)
}

/// Left to itself, clap_mangen has a synopsis in which no flag takes a value, and lists possible
/// values in roff that mandoc warns of.
fn as_in_help(mut command: Command) -> Command {
    let usage = command.render_usage().to_string().replace("Usage: ", "");
    command.override_usage(usage).mut_args(|argument| {
        let values = argument.get_possible_values();
        let names: Vec<_> = values.iter().map(PossibleValue::get_name).collect();
        if names.is_empty() || !argument.get_action().takes_values() {
            return argument;
        }
        let help = argument.get_help().map(ToString::to_string).unwrap_or_default();
        argument.help(format!("{help}: {}", names.join(", "))).hide_possible_values(true)
    })
}

/// The text of `ipoibd.toml`, with the keys filled in.
pub fn config_text() -> Result<String> {
    let mut text = text(CONFIG_PAGE)?.to_owned();
    for (table, keys) in config::key_help() {
        let entries: String = keys.iter().map(entry).collect();
        text = text.replace(&format!("{{{table} keys}}\n"), &entries);
    }
    Ok(text)
}

fn entry(KeyHelp { name, kind, default, flag, description }: &KeyHelp) -> String {
    let flag = flag.map(|flag| format!(" Flag: `--{flag}`.")).unwrap_or_default();
    format!("- `{name}` ({kind}): {description} Default: {default}.{flag}\n")
}
