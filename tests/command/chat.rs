//! Chat templates, `Chat` and `mila chat`.

use std::io::Write;
use std::ops::ControlFlow;
use std::process::Stdio;

use mila::{Chat, EngineOptions, Finish, LanguageModel, Message, Sampling};
use serde_json::json;

use crate::common::cpu;
use crate::common::runs::{Scratch, TEMPLATE, json_lines};
use crate::{command, outcome};

/// A scratch folder with the model `run`, which has a byte tokenizer and never emits an end token.
fn trained(context: usize) -> Scratch {
    let scratch = Scratch::new();
    let changes = ["tokenizer=byte", "train.steps=40", &format!("model.context={context}")];
    scratch.train("run", &changes).unwrap();
    scratch.write("run/chat_template.jinja", TEMPLATE);
    scratch
}

fn open(scratch: &Scratch) -> LanguageModel {
    LanguageModel::open(scratch.path("run"), &cpu()).unwrap()
}

fn text_of(ids: &[u32]) -> String {
    String::from_utf8(ids.iter().map(|&id| id as u8).collect()).unwrap()
}

fn go_on(_: &str) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

/// The texts are what Python's Jinja gives under transformers' settings.
#[test]
fn templates_render_as_in_transformers() {
    let scratch = trained(8);
    let messages = [Message::new("system", " é<\"\n"), Message::new("user", "hi")];
    let settings = json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": null});
    scratch.write("run/tokenizer_config.json", settings.to_string());
    let render = |template| {
        scratch.write("run/chat_template.jinja", template);
        open(&scratch).encode_chat(&messages).map(|ids| text_of(&ids))
    };
    for (template, text) in [
        (TEMPLATE, "s: é<\"\n;u:hi;a:"),
        ("{{ bos_token + messages[-1]['content'] + eos_token }}{{ pad_token }}", "<s>hi</s>"),
        ("  {% for m in messages[1:] %}\r\n{{ m.role }}\r\n  {% endfor %}\r\n.\n", "user\n."),
        ("{{ messages[0].content.strip() }}{{ 'user'.startswith('u') and 1 }}", "é<\"1"),
        ("{{ messages[:1] | tojson }}", r#"[{"role": "system", "content": " é<\"\n"}]"#),
        ("{% for m in messages %}{{ loop.index }}{% break %}{% endfor %}", "1"),
        ("{% if true %}\ra\rb{% endif %}", "a\nb"),
        ("a {%- generation %}b{% endgeneration -%} c", "abc"),
        ("{% if tools is none and not documents %}{{ strftime_now('%Y') | length }}{% endif %}", "4"),
    ] {
        assert_eq!(render(template).unwrap(), text, "{template}");
    }
    for (template, cause) in [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% for %}", "can't be read"),
        ("{{ strftime_now('%Q') }}", "not a format of dates"),
    ] {
        assert!(format!("{:#}", render(template).unwrap_err()).contains(cause), "{template}");
    }

    std::fs::remove_file(scratch.path("run/chat_template.jinja")).unwrap();
    assert!(open(&scratch).encode_chat(&messages).unwrap_err().to_string().contains("no chat template"));
    let named = json!([{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}]);
    for template in [json!("yes"), named] {
        scratch.write("run/tokenizer_config.json", json!({"chat_template": template}).to_string());
        assert_eq!(text_of(&open(&scratch).encode_chat(&messages).unwrap()), "yes");
    }
}

#[test]
fn a_turn_reuses_the_cache_and_says_what_a_fresh_one_would() {
    let scratch = trained(200);
    let sampling = Sampling::greedy(30);
    let mut chat = Chat::new(open(&scratch), &EngineOptions::default()).unwrap();
    let mut fresh = open(&scratch);
    let mut computed = 0;
    for (text, steps) in [("the cat", 99), ("a dog", 3), ("a bird", 99)] {
        let mut pieces = Vec::new();
        let on_text = |piece: &str| {
            pieces.push(piece.to_owned());
            if pieces.len() < steps { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let reply = chat.say(text, &sampling, on_text).unwrap();
        let whole = fresh.complete(&text_of(&reply.prompt_ids), &sampling).unwrap();
        assert_eq!((&reply.text, &reply.text[..]), (&pieces.concat(), &whole[..steps.min(30)]));
        assert_eq!((reply.reused, reply.finish == Finish::Cancelled), (computed, steps == 3));
        // A reply's last token never goes through the model, so it is not in the KV cache.
        computed = reply.prompt_ids.len() + reply.text.len() - 1;
    }
    assert_eq!(chat.messages().len(), 6);
}

#[test]
fn a_full_context_drops_the_oldest_turn_and_keeps_the_system_message() {
    let scratch = trained(40);
    let sampling = Sampling::greedy(4);
    let mut chat = Chat::new(open(&scratch), &EngineOptions::default()).unwrap();
    chat.messages_mut().push(Message::new("system", "be"));
    let forgotten = ["one", "two", "six"].map(|text| chat.say(text, &sampling, go_on).unwrap().forgotten);
    let before = chat.messages().to_vec();
    assert_eq!((forgotten, &before[0].content[..], &before[1].content[..]), ([0, 0, 2], "be", "two"));
    let error = chat.say(&"x".repeat(30), &sampling, go_on).unwrap_err().to_string();
    assert!(error.contains("40 tokens") && chat.messages() == before, "{error}");
}

#[cfg(unix)]
#[test]
fn ctrl_c_ends_the_reply_and_not_the_chat() {
    let scratch = trained(64);
    let line = "chat run --system be --temperature 0 --slide --max-tokens 1000000000 --log log.jsonl";
    let output = std::fs::File::create(scratch.path("output")).unwrap();
    let mut child = command(&scratch, line).stdin(Stdio::piped()).stdout(output).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let kill = format!("kill -INT {}", child.id());
    for (turns, lines) in [(1, "hello\r\n"), (2, "\n/reset\nagain\n")] {
        let printed = scratch.read("output").len();
        input.write_all(lines.as_bytes()).unwrap();
        while scratch.read("output").len() == printed {
            assert_eq!(child.try_wait().unwrap(), None);
        }
        assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        while scratch.read("log.jsonl").iter().filter(|&&byte| byte == b'\n').count() < turns {
            assert_eq!(child.try_wait().unwrap(), None);
        }
    }
    input.write_all(b"/exit\n").unwrap();
    assert!(child.wait().unwrap().success());
    let turns = json_lines(&String::from_utf8(scratch.read("log.jsonl")).unwrap());
    for (turn, prompt) in turns.iter().zip(["s:be;u:hello;a:", "s:be;u:again;a:"]) {
        assert_eq!((&turn["prompt_ids"], &turn["finish"]), (&json!(prompt.as_bytes()), &json!("cancelled")));
    }
}

#[test]
fn a_chat_that_cannot_work_is_refused_before_any_typing() {
    let scratch = trained(8);
    scratch.train("plain", &[]).unwrap();
    for (line, cause) in [
        ("chat plain", "no chat template"),
        ("chat run --json", "--log"),
        ("chat run --top-p 2", "top_p"),
        ("chat run --log no/such/log", "no/such/log"),
    ] {
        let outcome = outcome(&mut command(&scratch, line));
        assert!(outcome.status == Some(1) && outcome.stderr.contains(cause), "{line}: {}", outcome.stderr);
    }
}
