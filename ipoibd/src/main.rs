//! The `ipoibd` program.

fn main() -> std::process::ExitCode {
    ipoibd::main()
}
