//! `#[config]`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::parse::Parser;
use syn::{
    Data, DataStruct, DeriveInput, Error, Expr, Fields, GenericArgument, Ident, PathArguments, Result, Token,
    Type, Visibility, parse_quote,
};

/// A field, with what `#[config(..)]` says on it.
struct Setting {
    field: Ident,
    ty: Type,
    visibility: Visibility,
    default: Option<Expr>,
    /// The field of the `Site` that fills it in.
    inherit: Option<Ident>,
    shrink: Option<Expr>,
    /// Whether a constructor or a setter takes anything that converts to it.
    into: bool,
}

/// The `T` of an `Option<T>`.
fn option_content(ty: &Type) -> Option<&Type> {
    let Type::Path(path) = ty else { return None };
    let last = path.path.segments.last().filter(|last| last.ident == "Option")?;
    let PathArguments::AngleBracketed(arguments) = &last.arguments else { return None };
    let GenericArgument::Type(content) = arguments.args.first()? else { return None };
    Some(content)
}

impl Setting {
    /// Reads the field's `#[config(..)]` attributes, and takes them off it.
    fn take(field: &mut syn::Field, ident: Ident) -> Result<Self> {
        let mut setting = Self {
            field: ident,
            ty: field.ty.clone(),
            visibility: field.vis.clone(),
            default: None,
            inherit: None,
            shrink: None,
            into: false,
        };
        for attribute in field.attrs.extract_if(.., |attribute| attribute.path().is_ident("config")) {
            attribute.parse_nested_meta(|meta| {
                if meta.path.is_ident("default") {
                    setting.default = Some(meta.value()?.parse()?);
                } else if meta.path.is_ident("inherit") && meta.input.peek(Token![=]) {
                    setting.inherit = Some(meta.value()?.parse()?);
                } else if meta.path.is_ident("inherit") {
                    setting.inherit = Some(setting.field.clone());
                } else if meta.path.is_ident("shrink") {
                    setting.shrink = Some(meta.value()?.parse()?);
                } else if meta.path.is_ident("into") {
                    setting.into = true;
                } else {
                    return Err(
                        meta.error("unknown option; a field takes `default`, `inherit`, `shrink` and `into`")
                    );
                }
                Ok(())
            })?;
        }
        if setting.inherit.is_some() && setting.default.is_some() {
            let message = "a field with a `default` would not inherit; keep `default` or `inherit`";
            return Err(Error::new_spanned(&setting.field, message));
        }
        if setting.is_inherited_size() {
            if !matches!(&setting.ty, Type::Path(path) if path.path.is_ident("usize")) {
                return Err(Error::new_spanned(&setting.ty, "only a `usize` or an `Option` can `inherit`"));
            }
            field
                .attrs
                .push(parse_quote!(#[serde(skip_serializing_if = "::mila::nn::derive_support::is_unset")]));
        }
        Ok(setting)
    }

    fn is_inherited_size(&self) -> bool {
        self.inherit.is_some() && option_content(&self.ty).is_none()
    }

    /// The parameter through which a constructor or a setter takes this field.
    fn parameter(&self) -> TokenStream {
        let field = &self.field;
        let ty = option_content(&self.ty).unwrap_or(&self.ty);
        if self.into { quote!(#field: impl ::core::convert::Into<#ty>) } else { quote!(#field: #ty) }
    }

    /// The part of a struct expression that sets the field from that parameter.
    fn initializer(&self) -> TokenStream {
        let field = &self.field;
        let value = if self.into { quote!(#field.into()) } else { quote!(#field) };
        match option_content(&self.ty) {
            Some(_) => quote!(#field: ::core::option::Option::Some(#value)),
            None if self.into => quote!(#field: #value),
            None => value,
        }
    }

    fn default_initializer(&self) -> TokenStream {
        let field = &self.field;
        match &self.default {
            Some(value) => quote!(#field: #value),
            None => quote!(#field: ::core::default::Default::default()),
        }
    }

    fn setter(&self) -> TokenStream {
        let Self { field, visibility, .. } = self;
        let name = format_ident!("with_{}", field);
        let doc = format!("Sets `{}`.", field.unraw());
        let parameter = self.parameter();
        let initializer = self.initializer();
        quote! {
            #[doc = #doc]
            #[must_use]
            #visibility fn #name(self, #parameter) -> Self {
                Self { #initializer, ..self }
            }
        }
    }

    fn inherit_statement(&self) -> Option<TokenStream> {
        let field = &self.field;
        let source = self.inherit.as_ref()?;
        Some(if self.is_inherited_size() {
            quote!(if self.#field == 0 { self.#field = site.#source; })
        } else {
            quote!(self.#field = self.#field.or(site.#source.into());)
        })
    }

    fn shrink_statement(&self) -> Option<TokenStream> {
        let field = &self.field;
        match &self.shrink {
            Some(value) => Some(quote!(self.#field = #value;)),
            // It then inherits the small size of the check's model.
            None => self.is_inherited_size().then(|| quote!(self.#field = 0;)),
        }
    }
}

/// The fields that `new(..)` lists, if the options have it.
fn constructor_fields(options: TokenStream) -> Result<Option<Vec<Ident>>> {
    let mut fields = None;
    let parser = syn::meta::parser(|meta| {
        if !meta.path.is_ident("new") {
            return Err(meta.error("unknown option; a struct takes `new(FIELD, ..)`"));
        }
        let list;
        syn::parenthesized!(list in meta.input);
        fields = Some(list.parse_terminated(Ident::parse_any, Token![,])?.into_iter().collect());
        Ok(())
    });
    parser.parse2(options)?;
    Ok(fields)
}

fn constructor(fields: &[Ident], settings: &[Setting], visibility: &Visibility) -> Result<TokenStream> {
    let mut given = Vec::new();
    for field in fields {
        let setting = settings.iter().find(|setting| setting.field == *field);
        given
            .push(setting.ok_or_else(|| {
                Error::new_spanned(field, format!("there is no field `{field}` for `new`"))
            })?);
    }
    let mut doc = String::from("A config with these values. Any other field has its default.\n");
    for Setting { field, default, .. } in settings.iter().filter(|setting| !fields.contains(&setting.field)) {
        if let Some(value) = default {
            doc += &format!("\n- `{field}` is `{}`.", quote!(#value));
        }
    }
    let parameters = given.iter().map(|setting| setting.parameter());
    let initializers = given.iter().map(|setting| setting.initializer());
    Ok(quote! {
        #[doc = #doc]
        #visibility fn new(#(#parameters),*) -> Self {
            Self { #(#initializers,)* ..::core::default::Default::default() }
        }
    })
}

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let mut item: DeriveInput = syn::parse2(item)?;
    let Data::Struct(DataStruct { fields: Fields::Named(fields), .. }) = &mut item.data else {
        return Err(Error::new_spanned(&item.ident, "`#[config]` goes on a struct with named fields"));
    };
    if !item.generics.params.is_empty() {
        return Err(Error::new_spanned(&item.generics, "a config can't be generic; name its fields' types"));
    }
    let mut settings = Vec::new();
    for field in &mut fields.named {
        let Some(ident) = field.ident.clone() else { continue };
        settings.push(Setting::take(field, ident)?);
    }

    let support = crate::support();
    let ident = &item.ident;
    let new =
        constructor_fields(options)?.map(|fields| constructor(&fields, &settings, &item.vis)).transpose()?;
    let defaults = settings.iter().map(Setting::default_initializer);
    let setters = settings.iter().map(Setting::setter);
    let inherits = settings.iter().filter_map(Setting::inherit_statement);
    let shrinks = settings.iter().filter_map(Setting::shrink_statement);
    Ok(quote! {
        #[derive(Clone, Debug, PartialEq, #support::serde::Serialize, #support::serde::Deserialize)]
        #[serde(crate = "::mila::nn::derive_support::serde", default, deny_unknown_fields)]
        #[non_exhaustive]
        #item

        impl ::core::default::Default for #ident {
            fn default() -> Self {
                Self { #(#defaults),* }
            }
        }

        #[allow(dead_code, clippy::needless_update)]
        impl #ident {
            #new
            #(#setters)*
        }

        #[doc(hidden)]
        impl #support::Field for #ident {
            const IS_PLAIN: bool = true;

            fn visit_field<'visit>(&'visit self, _: &str, _: &mut #support::Visitor<'visit>) {}
        }

        #[doc(hidden)]
        impl #support::DerivedConfig for #ident {
            fn inherit(&mut self, site: &#support::Site) {
                #(#inherits)*
            }

            fn shrink(&mut self) {
                #(#shrinks)*
            }
        }
    })
}
