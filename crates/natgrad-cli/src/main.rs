//! The `natgrad` command.

fn main() -> std::process::ExitCode {
    natgrad_cli::run(std::env::args_os()).into()
}
