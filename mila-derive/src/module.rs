//! `#[derive(Module)]`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::meta::ParseNestedMeta;
use syn::spanned::Spanned;
use syn::{
    Attribute, Data, DeriveInput, Error, Expr, ExprPath, Fields, Ident, LitBool, LitStr, Result, Token,
};

/// Where the derived `plan` comes from.
enum Plan {
    /// The input's shape passes through these fields in turn.
    Chain(Vec<Ident>),
    Call(ExprPath),
}

/// What `#[module(..)]` says on the struct.
#[derive(Default)]
struct Options {
    kind: Option<Expr>,
    plan: Option<Plan>,
    check_cast: Option<ExprPath>,
}

/// A field that is not skipped.
struct Member {
    field: Ident,
    /// Its name in the tree.
    name: String,
    /// The statement of `visit` that lists it.
    visit: TokenStream,
}

fn parse_options(
    attributes: &[Attribute],
    mut each: impl FnMut(ParseNestedMeta) -> Result<()>,
) -> Result<()> {
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("module")) {
        attribute.parse_nested_meta(&mut each)?;
    }
    Ok(())
}

/// The function that the trait's `method` is to call.
fn delegate(meta: &ParseNestedMeta, method: &str) -> Result<ExprPath> {
    let function: ExprPath = meta.value()?.parse()?;
    // Were the struct to lack such a function, the path would name the trait's method, which would call itself.
    let segments = &function.path.segments;
    if segments.len() > 1 && segments.last().is_some_and(|last| last.ident == method) {
        let message = format!("`{method}` is the trait's own method; give your function another name");
        return Err(Error::new_spanned(function, message));
    }
    Ok(function)
}

impl Options {
    fn parse(attributes: &[Attribute]) -> Result<Self> {
        let mut options = Self::default();
        parse_options(attributes, |meta| {
            if options.plan.is_some() && (meta.path.is_ident("plan") || meta.path.is_ident("chain")) {
                return Err(meta.error("a module has one plan; keep one `plan` or one `chain`"));
            }
            if meta.path.is_ident("kind") {
                options.kind = Some(meta.value()?.parse()?);
            } else if meta.path.is_ident("plan") {
                options.plan = Some(Plan::Call(delegate(&meta, "plan")?));
            } else if meta.path.is_ident("chain") {
                let list;
                syn::parenthesized!(list in meta.input);
                let fields = list.parse_terminated(Ident::parse_any, Token![,])?;
                options.plan = Some(Plan::Chain(fields.into_iter().collect()));
            } else if meta.path.is_ident("check_cast") {
                options.check_cast = Some(delegate(&meta, "check_cast")?);
            } else {
                return Err(
                    meta.error("unknown option; a struct takes `kind`, `chain`, `plan` and `check_cast`")
                );
            }
            Ok(())
        })?;
        Ok(options)
    }
}

impl Member {
    /// Gives `None` for a field that is skipped.
    fn parse(field: &syn::Field, ident: &Ident) -> Result<Option<Self>> {
        let mut name = ident.unraw().to_string();
        let mut skip = false;
        let mut buffer = false;
        let mut persistent: Option<LitBool> = None;
        parse_options(&field.attrs, |meta| {
            if meta.path.is_ident("skip") {
                skip = true;
            } else if meta.path.is_ident("rename") {
                name = meta.value()?.parse::<LitStr>()?.value();
                if name.is_empty() || name.contains(['.', '*']) {
                    return Err(meta.error("a name is not empty, and holds no `.` or `*`"));
                }
            } else if meta.path.is_ident("buffer") {
                buffer = true;
            } else if meta.path.is_ident("persistent") {
                persistent = Some(meta.value()?.parse()?);
            } else {
                return Err(
                    meta.error("unknown option; a field takes `skip`, `rename`, `buffer` and `persistent`")
                );
            }
            Ok(())
        })?;
        if persistent.is_some() && !buffer {
            return Err(Error::new_spanned(persistent, "only a buffer takes `persistent`; add `buffer`"));
        }
        if skip && buffer {
            return Err(Error::new_spanned(ident, "a skipped field is no buffer; keep `skip` or `buffer`"));
        }
        if skip {
            return Ok(None);
        }
        // With the type's span, the compiler's error for an unsuitable type points at the field.
        let support = crate::support();
        let ty = &field.ty;
        let value = quote!(&self.#ident);
        let visitor = quote!(visitor);
        let visit = if buffer {
            let persistent = persistent.is_none_or(|given| given.value);
            quote_spanned!(ty.span()=> <#ty as #support::Buffer>::visit_buffer(#value, #name, #persistent, #visitor);)
        } else {
            quote_spanned!(ty.span()=> <#ty as #support::Field>::visit_field(#value, #name, #visitor);)
        };
        Ok(Some(Self { field: ident.clone(), name, visit }))
    }
}

fn members(item: &DeriveInput) -> Result<Vec<Member>> {
    let fields = match &item.data {
        Data::Struct(data) if !matches!(data.fields, Fields::Unnamed(_)) => &data.fields,
        _ => {
            let message = "only a struct with named fields can derive `Module`; implement it by hand instead";
            return Err(Error::new_spanned(&item.ident, message));
        }
    };
    let mut members: Vec<Member> = Vec::new();
    for field in fields {
        let Some(ident) = &field.ident else { continue };
        let Some(member) = Member::parse(field, ident)? else { continue };
        if members.iter().any(|earlier| earlier.name == member.name) {
            let message = format!("two fields are named `{}` in the tree; rename one", member.name);
            return Err(Error::new_spanned(ident, message));
        }
        members.push(member);
    }
    Ok(members)
}

fn plan_method(plan: &Plan, members: &[Member]) -> Result<TokenStream> {
    let support = crate::support();
    let body = match plan {
        Plan::Call(function) => quote!(#function(self, input, planner)),
        Plan::Chain(fields) => {
            let mut steps = Vec::new();
            for field in fields {
                let Some(Member { name, .. }) = members.iter().find(|member| member.field == *field) else {
                    let message = format!("there is no field `{field}` to chain, or it is skipped");
                    return Err(Error::new_spanned(field, message));
                };
                steps.push(quote!(let input = #support::Chained::plan_field(&mut self.#field, #name, input, planner)?;));
            }
            quote!(#(#steps)* ::core::result::Result::Ok(input))
        }
    };
    Ok(quote! {
        fn plan(&mut self, input: #support::Shape, planner: &mut #support::Planner) -> #support::Result<#support::Shape> {
            #body
        }
    })
}

/// `RmsNorm` and `RMSNorm` both give `rms_norm`.
pub(crate) fn snake_case(name: &str) -> String {
    let letters: Vec<char> = name.chars().collect();
    let mut snake = String::new();
    for (index, letter) in letters.iter().enumerate() {
        if letter.is_uppercase() && index > 0 && !snake.ends_with('_') {
            let before_lowercase = letters.get(index + 1).is_some_and(|next| next.is_lowercase());
            if before_lowercase || !letters[index - 1].is_uppercase() {
                snake.push('_');
            }
        }
        snake.extend(letter.to_lowercase());
    }
    snake
}

pub(crate) fn expand(item: TokenStream) -> Result<TokenStream> {
    let item: DeriveInput = syn::parse2(item)?;
    let options = Options::parse(&item.attrs)?;
    let members = members(&item)?;

    let support = crate::support();
    let ident = &item.ident;
    let name = snake_case(&ident.unraw().to_string());
    let kind = options.kind.map_or(quote!(#name), |kind| quote!(#kind));
    let visits = members.iter().map(|member| &member.visit);
    let plan = options.plan.map(|plan| plan_method(&plan, &members)).transpose()?;
    let check_cast = options.check_cast.map(|function| {
        quote! {
            fn check_cast(
                &self,
                device: ::core::option::Option<&#support::Device>,
                dtype: ::core::option::Option<#support::DType>,
            ) -> #support::Result<()> {
                #function(self, device, dtype)
            }
        }
    });
    let (impl_generics, type_generics, where_clause) = item.generics.split_for_impl();
    Ok(quote! {
        #[automatically_derived]
        impl #impl_generics #support::Module for #ident #type_generics #where_clause {
            fn kind(&self) -> &'static str {
                #kind
            }

            fn visit<'visit>(&'visit self, visitor: &mut #support::Visitor<'visit>) {
                #(#visits)*
            }

            #plan
            #check_cast
        }
    })
}
