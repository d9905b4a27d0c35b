//! `#[component]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Error, ImplItem, Item, ItemImpl, Result, parse_quote};

fn has_method(block: &ItemImpl, name: &str) -> bool {
    block.items.iter().any(|item| matches!(item, ImplItem::Fn(method) if method.sig.ident == name))
}

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> Result<TokenStream> {
    if !options.is_empty() {
        return Err(Error::new_spanned(options, "`#[component]` takes no options"));
    }
    let mut block = match syn::parse2(item)? {
        Item::Impl(block) if block.trait_.is_some() => block,
        other => {
            return Err(Error::new_spanned(other, "`#[component]` goes on an `impl Component for ..` block"));
        }
    };
    let support = crate::support();
    if !has_method(&block, "inherit") {
        block.items.push(parse_quote! {
            fn inherit(config: &mut Self::Config, site: &#support::Site) {
                #support::DerivedConfig::inherit(config, site);
            }
        });
    }
    if !has_method(&block, "shrink") {
        block.items.push(parse_quote! {
            fn shrink(config: &mut Self::Config) {
                #support::DerivedConfig::shrink(config);
            }
        });
    }
    Ok(quote!(#block))
}
