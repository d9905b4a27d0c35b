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
    for (before, begun, offered) in
        [("train", "--res", "--resume"), ("chat model --weights", "i", "int8 int4")]
    {
        let words = before.split(' ').count() + 1;
        let previous = before.rsplit(' ').next().unwrap();
        let typed =
            format!("COMP_WORDS=(mila {before} {begun}); COMP_CWORD={words}; _mila mila {begun} {previous}");
        scratch.write("typed.sh", format!("{script}{typed}; echo ${{COMPREPLY[@]}}"));
        let said = crate::outcome(std::process::Command::new("bash").arg(scratch.path("typed.sh"))).stdout;
        assert_eq!(said.trim_end(), offered);
    }
}
