//! `ipoibd generate`: the man pages and the shell completions, for the packages.

use std::path::Path;

use anyhow::{Context, Result};
use clap::{Command, ValueEnum};
use clap_complete::Shell;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Generated {
    Man,
    Completions,
}

pub fn main(mut program: Command, what: Generated, directory: &Path) -> Result<()> {
    let write = || {
        std::fs::create_dir_all(directory)?;
        match what {
            Generated::Man => write_man_pages(program, directory),
            Generated::Completions => {
                [Shell::Bash, Shell::Zsh, Shell::Fish].into_iter().try_for_each(|shell| {
                    clap_complete::generate_to(shell, &mut program, "ipoibd", directory).map(drop)
                })
            }
        }
    };
    write().with_context(|| format!("cannot write to {}", directory.display()))
}

/// Writes a page in section 8 for the program, and one for each command.
fn write_man_pages(program: Command, directory: &Path) -> std::io::Result<()> {
    let mut program = program.disable_help_subcommand(true);
    program.build();
    let commands = program.get_subcommands().filter(|command| !command.is_hide_set());
    for command in commands.chain([&program]) {
        let source = concat!("ipoibd ", env!("CARGO_PKG_VERSION"));
        clap_mangen::Man::new(command.clone())
            .section("8")
            .source(source)
            .generate_to(directory)?;
    }
    Ok(())
}
