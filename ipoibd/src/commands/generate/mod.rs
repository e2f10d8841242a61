//! `ipoibd generate`: the man pages and the shell completions, for the packages.

mod man;
mod markup;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Command, ValueEnum};
use clap_complete::Shell;

#[derive(Debug, Args)]
pub struct GenerateArgs {
    what: Generated,
    directory: PathBuf,
    /// The date in the man pages' footer
    #[arg(long, value_name = "YYYY-MM-DD", default_value = "")]
    date: String,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Generated {
    Man,
    Completions,
}

pub fn main(mut program: Command, args: &GenerateArgs) -> Result<()> {
    let GenerateArgs { what, directory, date } = args;
    let cannot_write = || format!("cannot write to {}", directory.display());
    fs::create_dir_all(directory).with_context(cannot_write)?;
    match what {
        Generated::Man => man::pages(program, date)?
            .into_iter()
            .try_for_each(|(name, roff)| fs::write(directory.join(name), roff)),
        Generated::Completions => {
            [Shell::Bash, Shell::Zsh, Shell::Fish].into_iter().try_for_each(|shell| {
                clap_complete::generate_to(shell, &mut program, "ipoibd", directory).map(drop)
            })
        }
    }
    .with_context(cannot_write)
}
