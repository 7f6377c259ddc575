//! The sources keep their shape: a type's inherent methods are in one file, and no files import
//! each other in a circle.
//!
//! A file imports another if a `use` or a path in it leads to an item that the other defines,
//! through any re-exports. Every platform and feature counts, but not `cfg(test)` or `cfg(doc)`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, Item, Lit, Meta, Token, UseTree};

type Segments = Vec<String>;
type ReadFile<'a> = &'a dyn Fn(&Path) -> Option<String>;
/// For each file, the files that it imports, each with one item that it takes from there.
type Imports<'a> = BTreeMap<&'a Path, BTreeMap<&'a Path, String>>;

/// A crate's modules. The first is its root.
struct Crate {
    modules: Vec<Module>,
}

#[derive(Default)]
struct Module {
    file: PathBuf,
    parent: usize,
    /// A name has several children if `cfg` chooses among them.
    children: Vec<(String, usize)>,
    items: BTreeSet<String>,
    imports: Vec<(String, Segments)>,
    globs: Vec<Segments>,
    /// Every path that the module mentions, those of its imports included.
    paths: BTreeSet<Segments>,
    /// The type of each inherent `impl`.
    impls: Vec<Segments>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Definition {
    Module(usize),
    Item(usize, String),
}

impl Crate {
    fn load(root: &Path, read: ReadFile<'_>) -> Self {
        let mut this = Self { modules: Vec::new() };
        this.add_file(root, 0, read).expect("a crate has a root");
        this
    }

    /// Describes each violation in one line.
    fn violations(&self) -> Vec<String> {
        [self.spread_types(), self.circles()].concat()
    }

    fn add_file(&mut self, file: &Path, parent: usize, read: ReadFile<'_>) -> Option<usize> {
        let syntax = syn::parse_file(&read(file)?)
            .unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        let owns_folder = file.ends_with("mod.rs") || file.ends_with("lib.rs");
        let folder = if owns_folder { file.parent()?.into() } else { file.with_extension("") };
        Some(self.add_module(file, &folder, &syntax.items, parent, read))
    }

    /// The files of the module's children are in `folder`.
    fn add_module(
        &mut self,
        file: &Path,
        folder: &Path,
        items: &[Item],
        parent: usize,
        read: ReadFile<'_>,
    ) -> usize {
        let id = self.modules.len();
        self.modules.push(Module { file: file.into(), parent, ..Module::default() });
        for item in items.iter().filter(|item| is_built(item)) {
            let Item::Mod(child) = item else {
                self.modules[id].items.extend(header(item).1.map(ToString::to_string));
                self.modules[id].visit_item(item);
                continue;
            };
            let name = child.ident.to_string();
            let children: Vec<_> = match &child.content {
                Some((_, items)) => {
                    vec![self.add_module(file, &folder.join(&name), items, id, read)]
                }
                None => {
                    let usual = [format!("{name}.rs"), format!("{name}/mod.rs")];
                    let chosen = child.attrs.iter().flat_map(|attr| path_attributes(&attr.meta));
                    let files = usual.map(|usual| folder.join(usual)).into_iter();
                    let files = files.chain(chosen.map(|chosen| file.with_file_name(chosen)));
                    files.filter_map(|file| self.add_file(&file, id, read)).collect()
                }
            };
            assert!(!children.is_empty(), "{}: no file for `mod {name}`", file.display());
            self.modules[id].children.extend(children.into_iter().map(|id| (name.clone(), id)));
        }
        id
    }

    /// What `path` means in `module`, which is nothing if it leads out of the crate. `open` holds
    /// the lookups in progress, since imports and globs may lead back to themselves.
    fn resolve(
        &self,
        module: usize,
        path: &[String],
        open: &mut Vec<(usize, String)>,
    ) -> BTreeSet<Definition> {
        let mut found = BTreeSet::from([Definition::Module(module)]);
        for name in path {
            let step = |definition| match definition {
                Definition::Module(module) => self.look_up(module, name, open),
                // The rest of the path is a variant or an associated item.
                item => BTreeSet::from([item]),
            };
            found = found.into_iter().flat_map(step).collect();
        }
        found
    }

    fn look_up(
        &self,
        id: usize,
        name: &str,
        open: &mut Vec<(usize, String)>,
    ) -> BTreeSet<Definition> {
        let (module, lookup) = (&self.modules[id], (id, name.to_owned()));
        match name {
            "crate" => return [Definition::Module(0)].into(),
            "self" => return [Definition::Module(id)].into(),
            "super" => return [Definition::Module(module.parent)].into(),
            _ if open.contains(&lookup) => return BTreeSet::new(),
            _ => open.push(lookup),
        }
        let children = module.children.iter().filter(|(child, _)| child == name);
        let mut found: BTreeSet<_> = children.map(|&(_, id)| Definition::Module(id)).collect();
        found.extend(module.items.get(name).map(|name| Definition::Item(id, name.clone())));
        let imports: Vec<_> = module.imports.iter().filter(|(alias, _)| alias == name).collect();
        if found.is_empty() && imports.is_empty() {
            for source in module
                .globs
                .iter()
                .flat_map(|glob| self.resolve(id, glob, open))
                .collect::<Vec<_>>()
            {
                if let Definition::Module(source) = source {
                    found.extend(self.look_up(source, name, open));
                }
            }
        }
        found.extend(imports.into_iter().flat_map(|(_, path)| self.resolve(id, path, open)));
        open.pop();
        found
    }

    /// The items that `path` leads to, each with its module.
    fn items(&self, module: usize, path: &[String]) -> impl Iterator<Item = (usize, String)> {
        self.resolve(module, path, &mut Vec::new()).into_iter().filter_map(|found| match found {
            Definition::Item(module, name) => Some((module, name)),
            Definition::Module(_) => None,
        })
    }

    /// The types that have an inherent `impl` in more than one file.
    fn spread_types(&self) -> Vec<String> {
        let mut files = BTreeMap::<_, BTreeSet<_>>::new();
        for (id, module) in self.modules.iter().enumerate() {
            for item in module.impls.iter().flat_map(|path| self.items(id, path)) {
                files.entry(item).or_default().insert(show(&module.file));
            }
        }
        let spread = files.into_iter().filter(|(_, files)| files.len() > 1);
        spread
            .map(|((_, name), files)| {
                format!("{name} has methods in {}", Vec::from_iter(files).join(" and "))
            })
            .collect()
    }

    /// Enough circles to show every file that is in one.
    fn circles(&self) -> Vec<String> {
        let mut imports = Imports::new();
        for (id, module) in self.modules.iter().enumerate() {
            for (owner, name) in module.paths.iter().flat_map(|path| self.items(id, path)) {
                let source = &self.modules[owner].file;
                if *source != module.file {
                    imports.entry(&module.file).or_default().entry(source).or_insert(name);
                }
            }
        }
        let (mut shown, mut circles) = (BTreeSet::new(), Vec::new());
        for &start in imports.keys() {
            if !shown.contains(start)
                && let Some(circle) = shortest_circle(&imports, start)
            {
                let step = |pair: &[&Path]| {
                    format!(" -> {} ({})", show(pair[1]), imports[pair[0]][pair[1]])
                };
                circles.push(show(start) + &circle.windows(2).map(step).collect::<String>());
                shown.extend(circle);
            }
        }
        circles
    }
}

impl Module {
    fn add_import(&mut self, mut path: Segments, tree: &UseTree) {
        let (ident, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_import(path, &step.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_import(path.clone(), tree));
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        if ident != "self" {
            path.push(ident.to_string());
        }
        self.imports.extend(alias.or(path.last().cloned()).map(|alias| (alias, path.clone())));
        self.paths.insert(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            _ if !is_built(item) => return,
            Item::Use(import) => self.add_import(Vec::new(), &import.tree),
            Item::Impl(block) if block.trait_.is_none() => {
                if let syn::Type::Path(of) = &*block.self_ty {
                    self.impls.push(segments(&of.path));
                }
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_impl_item_fn(&mut self, method: &syn::ImplItemFn) {
        if !method.attrs.iter().any(excludes_from_build) {
            visit::visit_impl_item_fn(self, method);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.insert(segments(path));
        visit::visit_path(self, path);
    }

    /// Only arguments that are expressions can be read without expanding the macro.
    fn visit_macro(&mut self, call: &syn::Macro) {
        let arguments = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated);
        arguments.iter().flatten().for_each(|argument| self.visit_expr(argument));
    }

    // The paths in attributes and in `pub(in path)` import nothing.
    fn visit_attribute(&mut self, _: &Attribute) {}
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

/// The files from `start` back to itself, by a breadth-first search.
fn shortest_circle<'a>(imports: &Imports<'a>, start: &'a Path) -> Option<Vec<&'a Path>> {
    let (mut trails, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(trail) = trails.pop_front() {
        for &next in imports.get(trail.last()?).into_iter().flat_map(BTreeMap::keys) {
            let longer = [&trail[..], &[next]].concat();
            if next == start {
                return Some(longer);
            } else if seen.insert(next) {
                trails.push_back(longer);
            }
        }
    }
    None
}

/// An item's attributes, and the name that it defines.
fn header(item: &Item) -> (&[Attribute], Option<&syn::Ident>) {
    match item {
        Item::Const(item) => (&item.attrs, Some(&item.ident)),
        Item::Enum(item) => (&item.attrs, Some(&item.ident)),
        Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
        Item::Static(item) => (&item.attrs, Some(&item.ident)),
        Item::Struct(item) => (&item.attrs, Some(&item.ident)),
        Item::Trait(item) => (&item.attrs, Some(&item.ident)),
        Item::Type(item) => (&item.attrs, Some(&item.ident)),
        Item::Union(item) => (&item.attrs, Some(&item.ident)),
        Item::Impl(item) => (&item.attrs, None),
        Item::Macro(item) => (&item.attrs, None),
        Item::Mod(item) => (&item.attrs, None),
        Item::Use(item) => (&item.attrs, None),
        _ => (&[], None),
    }
}

fn is_built(item: &Item) -> bool {
    !header(item).0.iter().any(excludes_from_build)
}

/// Whether this is a `cfg` that holds only for tests or documentation.
fn excludes_from_build(attribute: &Attribute) -> bool {
    fn needs_test_or_doc(condition: &Meta) -> bool {
        match segments(condition.path()).concat().as_str() {
            "test" | "doc" | "doctest" => true,
            "cfg" | "all" => arguments(condition).iter().any(needs_test_or_doc),
            "any" => arguments(condition).iter().all(needs_test_or_doc),
            _ => false,
        }
    }
    attribute.path().is_ident("cfg") && needs_test_or_doc(&attribute.meta)
}

/// The files that `path = ".."` names, alone or in a `cfg_attr`.
fn path_attributes(meta: &Meta) -> Vec<String> {
    if let Meta::NameValue(pair) = meta
        && pair.path.is_ident("path")
        && let Expr::Lit(syn::ExprLit { lit: Lit::Str(file), .. }) = &pair.value
    {
        return vec![file.value()];
    }
    arguments(meta).iter().flat_map(path_attributes).collect()
}

fn arguments(meta: &Meta) -> Punctuated<Meta, Token![,]> {
    let list = meta.require_list();
    list.and_then(|list| list.parse_args_with(Punctuated::parse_terminated)).unwrap_or_default()
}

fn segments(path: &syn::Path) -> Segments {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}

fn show(file: &Path) -> String {
    file.display().to_string().replace('\\', "/")
}

fn assert_well_structured(folder: &str) {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let read = |file: &Path| std::fs::read_to_string(workspace.join(file)).ok();
    let violations = Crate::load(&Path::new(folder).join("lib.rs"), &read).violations();
    assert!(violations.is_empty(), "\n{}", violations.join("\n"));
}

/// The violations in a crate with modules `a` and `b`, whose root re-exports `a::A` as `Renamed`.
fn violations_in(a: &str, b: &str) -> Vec<String> {
    let root = "mod a; mod b; pub use a::A as Renamed;";
    let files = [("lib.rs", root), ("a.rs", a), ("b/mod.rs", b)];
    let read = |file: &Path| {
        files.iter().find(|(name, _)| Path::new(name) == file).map(|(_, text)| text.to_string())
    };
    Crate::load(Path::new("lib.rs"), &read).violations()
}

#[test]
fn core_has_no_spread_types_or_circles() {
    assert_well_structured("core/src");
}

#[test]
fn shell_has_no_spread_types_or_circles() {
    assert_well_structured("shell/src");
}

#[test]
fn db_has_no_spread_types_or_circles() {
    assert_well_structured("shell/db/src");
}

#[test]
fn methods_in_two_files_are_found_under_any_name() {
    let a = "pub struct A; impl A {} impl A {}";
    assert_eq!(violations_in(a, "impl crate::Renamed {}"), ["A has methods in a.rs and b/mod.rs"]);
    assert!(violations_in(a, "impl Send for crate::Renamed {}").is_empty());
    assert!(violations_in(a, "struct A; impl A {}").is_empty());
}

#[test]
fn a_circle_is_found_however_the_import_is_written() {
    for import in [
        "use crate::a::A;",
        "use crate::Renamed;",
        "use super::a::{self as other}; fn f(_: other::A) {}",
        "use super::*; fn f(_: Renamed) {}",
        "fn f() { use crate::a::A; }",
        "fn f() { assert!(crate::a::A::is_good()); }",
        "mod inner { use super::super::a::A; }",
        "#[cfg(any(test, windows))] use crate::a::A;",
        "#[cfg(not(test))] use crate::a::A;",
    ] {
        let found = violations_in("pub struct A(crate::b::B);", &format!("pub struct B; {import}"));
        assert_eq!(found, ["a.rs -> b/mod.rs (B) -> a.rs (A)"], "{import}");
    }
}

#[test]
fn imports_for_tests_or_documentation_make_no_circle() {
    for import in [
        "#[cfg(doc)] use crate::a::A;",
        "#[cfg(all(test, unix))] use crate::a::A;",
        "#[cfg(test)] mod tests { use crate::a::A; }",
    ] {
        let found = violations_in("pub struct A(crate::b::B);", &format!("pub struct B; {import}"));
        assert!(found.is_empty(), "{import}: {found:?}");
    }
}
