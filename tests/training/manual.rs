//! `docs/config.md` and the catalogue's table have every key, with its true default.

use mila::Config;
use serde_json::{Value, json};

use crate::common::root;

fn resolve(change: &str) -> mila::Result<Value> {
    let scratch = crate::common::runs::Scratch::new();
    scratch.write("empty.json", "{}");
    Ok(json!(Config::load(scratch.path("empty.json"), &[change, "model.vocab=1", "model.context=1"])?))
}

/// The types that the section at `key` takes, as its error lists them.
fn types(key: &str) -> Vec<String> {
    let error = format!("{:#}", resolve(&format!("{key}=?")).unwrap_err());
    let (listed, _) = error.split_once("(valid: ").unwrap().1.split_once(')').unwrap();
    listed.split(", ").map(String::from).collect()
}

#[test]
fn every_key_is_documented_with_its_default() {
    let manual = std::fs::read_to_string(root().join("docs/config.md")).unwrap();
    let catalogue = std::fs::read_to_string(root().join("docs/custom-layers.md")).unwrap();
    // A heading's name, the section's key, and a value that brings out its defaults.
    let mut sections: Vec<(String, &str, Value)> =
        ["model", "model.block", "model.head", "model.init", "data", "train", "train.schedule", "report"]
            .map(|key| (key.to_owned(), key, json!({})))
            .into();
    sections.push(("rope".into(), "model.block.attention.rope", json!(true)));
    sections.push(("model.lora".into(), "model.lora", json!(true)));
    sections.push(("train.score".into(), "train.score", json!({})));
    sections.push(("dpo".into(), "train.objective", json!("dpo")));
    for key in ["model.block.mlp", "train.optimizer"] {
        sections.extend(types(key).into_iter().map(|kind| (kind.clone(), key, json!(kind))));
    }
    assert!(sections.len() >= 20);
    for (name, key, value) in sections {
        let resolved = resolve(&format!("{key}={value}")).unwrap();
        let keys = key.split('.').fold(&resolved, |value, key| &value[key]).as_object().unwrap();
        let lists_it =
            |row: &&str| row.split('|').nth(1).is_some_and(|types| types.contains(&format!("`{name}`")));
        if let Some(row) = catalogue.split_once("| `\"type\"` |").unwrap().1.lines().find(lists_it) {
            for (key, default) in keys.iter().filter(|(key, _)| *key != "type") {
                let is_required =
                    [json!(0), json!([])].contains(default) && row.contains(&format!("`{key}`"));
                assert!(
                    is_required || row.contains(&format!("`{key}={default}`")),
                    "`{name}` lacks `{key}={default}`"
                );
            }
            continue;
        }
        if keys.len() == 1 {
            assert!(
                manual.contains(&format!("`{name}`")),
                "`{name}`, which has no settings, is not mentioned"
            );
            continue;
        }
        let section = manual
            .split("\n#")
            .find(|section| section.lines().next().unwrap().ends_with(&format!("# `{name}`")));
        let section = section.unwrap_or_else(|| panic!("no heading for `{name}`"));
        for (key, default) in keys {
            let row = match key.as_str() {
                "type" if value.is_string() => continue,
                // These have a section of their own, or follow the data.
                _ if default.is_object() || ["vocab", "context"].contains(&key.as_str()) => {
                    format!("| `{key}` |")
                }
                _ => format!("| `{key}` | `{default}` |"),
            };
            assert!(section.contains(&row), "`{name}` lacks the row {row}");
        }
    }
    let top = resolve("description=any").unwrap().as_object().unwrap().keys().cloned().collect();
    for name in
        [top, types("tokenizer"), types("train.schedule"), types("model.block.mlp.activation")].concat()
    {
        assert!(manual.contains(&format!("| `{name}` |")), "no row for `{name}`");
    }
}
