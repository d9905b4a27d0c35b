//! What the macros say to misuse. tests/tree/derived/ runs the code that they write.

use proc_macro2::TokenStream;

use crate::{component, config, module};

fn tokens(source: &str) -> TokenStream {
    source.parse().unwrap()
}

#[track_caller]
fn assert_refused(expansion: syn::Result<TokenStream>, cause: &str) {
    let message = expansion.expect_err(cause).to_string();
    assert!(message.contains(cause), "expected {cause:?} in: {message}");
}

#[test]
fn a_kind_is_the_name_in_snake_case() {
    for (name, kind) in
        [("Mlp", "mlp"), ("RmsNorm", "rms_norm"), ("RMSNorm", "rms_norm"), ("Gpt2MLP", "gpt2_mlp")]
    {
        assert_eq!(module::snake_case(name), kind);
    }
}

#[test]
fn misuse_of_the_module_derive_is_explained() {
    for (item, cause) in [
        ("enum A { B }", "only a struct with named fields"),
        ("struct A(Linear);", "only a struct with named fields"),
        ("#[module(skip)] struct A;", "a struct takes `kind`"),
        ("#[module(plan = Self::plan)] struct A;", "give your function another name"),
        ("#[module(chain(), plan = Self::make_plan)] struct A;", "one plan"),
        ("#[module(chain(b))] struct A { #[module(skip)] b: Linear }", "no field `b` to chain"),
        ("struct A { #[module(frozen)] b: Linear }", "a field takes `skip`"),
        (r#"struct A { #[module(rename = "b.c")] b: Linear }"#, "holds no `.`"),
        (r#"struct A { b: Linear, #[module(rename = "b")] c: Linear }"#, "two fields are named `b`"),
        ("struct A { #[module(persistent = false)] b: Parameter }", "add `buffer`"),
        ("struct A { #[module(skip, buffer)] b: Parameter }", "keep `skip` or `buffer`"),
    ] {
        assert_refused(module::expand(tokens(item)), cause);
    }
}

#[test]
fn misuse_of_the_attributes_is_explained() {
    for (options, item, cause) in [
        ("", "struct A(usize);", "a struct with named fields"),
        ("", "struct A<T> { b: T }", "can't be generic"),
        ("setters", "struct A {}", "a struct takes `new"),
        ("new(c)", "struct A { b: usize }", "no field `c` for `new`"),
        ("", "struct A { #[config(required)] b: usize }", "a field takes `default`"),
        ("", "struct A { #[config(inherit)] bias: bool }", "only a `usize` or an `Option`"),
        ("", "struct A { #[config(inherit, default = 8)] width: usize }", "keep `default` or `inherit`"),
    ] {
        assert_refused(config::expand(tokens(options), tokens(item)), cause);
    }
    for (options, item, cause) in [
        ("", "struct A;", "goes on an `impl Component"),
        ("", "impl A {}", "goes on an `impl Component"),
        ("shrink", "impl Component for A {}", "takes no options"),
    ] {
        assert_refused(component::expand(tokens(options), tokens(item)), cause);
    }
}
