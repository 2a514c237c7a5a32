use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // With the default of a second, what a burst has freed outweighs all that is in use.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 50);
    stowq::cli::main()
}
