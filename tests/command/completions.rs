//! `mila completions`

use crate::common::runs::Scratch;
use crate::succeed;

#[test]
fn every_shells_script_has_the_commands_and_their_options() {
    let scratch = Scratch::new();
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = succeed(&scratch, &format!("completions {shell}")).stdout;
        assert!(
            ["gradcheck", "stop-after", "prompt-ids"].iter().all(|word| script.contains(word)),
            "{shell}"
        );
    }
}

#[cfg(target_os = "linux")]
#[test]
fn bash_completes_with_its_script() {
    let scratch = Scratch::new();
    let script = succeed(&scratch, "completions bash").stdout;
    let typed = "COMP_WORDS=(mila train --res); COMP_CWORD=2; _mila mila --res train; echo ${COMPREPLY[@]}";
    scratch.write("typed.sh", script + typed);
    assert_eq!(
        crate::outcome(std::process::Command::new("bash").arg(scratch.path("typed.sh"))).stdout,
        "--resume\n"
    );
}
