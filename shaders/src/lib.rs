//! The WGSL sources of sparsefuse, and the few directives that specialise them.
//!
//! WGSL has no includes, no generics and no way to unroll a loop, so a line may hold a directive:
//!
//! | Directive | Meaning |
//! | --- | --- |
//! | `#include common/element` | That file's text |
//! | `#if NAME`, `#elif NAME`, `#else`, `#end` | The first branch whose constant is set and not 0 |
//! | `#for i in NAME`, `#end` | The body once for each value below the constant, with `$i` replaced |
//! | `#for i in one two`, `#end` | The body once for each word |
//!
//! Every constant is also declared in the result, as a `const` of type `u32`.

#![forbid(unsafe_code)]

use std::fmt::Write;

/// A name in capitals and its value.
pub type Constant = (&'static str, u32);

macro_rules! sources {
    (shaders { $($shader:ident = $path:literal,)* } includes { $($include:literal,)* }) => {
        /// A compute shader. Its entry point is `main`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Shader {
            $(#[doc = concat!("`", $path, ".wgsl`.")] $shader,)*
        }

        impl Shader {
            /// The source's path, without its extension.
            pub fn path(self) -> &'static str {
                match self {
                    $(Self::$shader => $path,)*
                }
            }
        }

        fn text(path: &str) -> &'static str {
            match path {
                $($path => include_str!(concat!("../wgsl/", $path, ".wgsl")),)*
                $($include => include_str!(concat!("../wgsl/", $include, ".wgsl")),)*
                _ => unreachable!("{path} is not embedded"),
            }
        }
    };
}

sources! {
    shaders {
        Gather = "common/gather",
        Repack = "common/repack",
        Scan = "common/scan",
        CsrEntries = "csr/entries",
        CsrProduct = "csr/product",
        Cooperative = "gemm/cooperative",
        Lookup = "gemm/lookup",
        Pointwise = "gemm/pointwise",
        Reduce = "gemm/reduce",
        Stream = "gemm/stream",
        Tiled = "gemm/tiled",
        Crowded = "sparse24/crowded",
        Decompress = "sparse24/decompress",
        Prune = "sparse24/prune",
        Assign = "spgemm/assign",
        EscCompress = "spgemm/esc_compress",
        EscExpand = "spgemm/esc_expand",
        EscSort = "spgemm/esc_sort",
        GiantDrain = "spgemm/giant_drain",
        GiantWalk = "spgemm/giant_walk",
        Hash = "spgemm/hash",
        Masked = "spgemm/masked",
        Measure = "spgemm/measure",
        Merge = "spgemm/merge",
        Ranked = "spgemm/ranked",
        Tally = "spgemm/tally",
        TopK = "spgemm/top_k",
        Transpose = "spgemm/transpose",
        Window = "spgemm/window",
    }
    includes {
        "common/element",
        "common/entry",
        "common/store",
        "common/team",
        "csr/matrix",
        "gemm/activation",
        "gemm/epilogue",
        "gemm/operands",
        "gemm/params",
        "gemm/stage",
        "sparse24/storage",
        "spgemm/accumulator",
        "spgemm/arithmetic",
        "spgemm/bins",
        "spgemm/esc_item",
        "spgemm/fixed_point",
        "spgemm/giant",
        "spgemm/layout",
        "spgemm/operands",
        "spgemm/ordered",
        "spgemm/result",
        "spgemm/task",
        "spgemm/walk",
    }
}

impl Shader {
    /// Plain WGSL for these constants.
    ///
    /// ```
    /// # use sparsefuse_shaders::Shader;
    /// let source = Shader::Scan.source(&[("UNUSED", 3)]);
    /// assert!(source.contains("const UNUSED = 3u;") && !source.contains("#include"));
    /// ```
    pub fn source(self, constants: &[Constant]) -> String {
        expand(text(self.path()), constants)
    }
}

fn expand(template: &str, constants: &[Constant]) -> String {
    let mut expansion = Expansion { constants, head: String::new(), body: String::new() };
    expansion.push(template);
    let Expansion { mut head, body, .. } = expansion;
    for (name, value) in constants {
        let _ = writeln!(head, "const {name} = {value}u;");
    }
    head + &body
}

struct Expansion<'a> {
    constants: &'a [Constant],
    /// The lines that WGSL wants before any declaration.
    head: String,
    body: String,
}

impl Expansion<'_> {
    fn value(&self, name: &str) -> u32 {
        self.constants.iter().find(|(known, _)| *known == name).map_or(0, |(_, value)| *value)
    }

    fn push(&mut self, template: &str) {
        let mut lines = template.lines();
        while let Some(line) = lines.next() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["#include", path] => self.push(text(path)),
                ["#if", name] => {
                    let mut taken = branches(name, &mut lines).into_iter();
                    let holds = |name: &str| name.is_empty() || self.value(name) != 0;
                    if let Some((_, body)) = taken.find(|(name, _)| holds(name)) {
                        self.push(&body);
                    }
                }
                ["#for", variable, "in", ref words @ ..] => {
                    let (_, body) = branches("", &mut lines).swap_remove(0);
                    let values: Vec<String> = match words {
                        [count] => (0..self.value(count)).map(|value| value.to_string()).collect(),
                        _ => words.iter().map(ToString::to_string).collect(),
                    };
                    for value in values {
                        self.push(&body.replace(&format!("${variable}"), &value));
                    }
                }
                ["enable" | "diagnostic(off,", ..] => self.head.extend([line, "\n"]),
                _ => self.body.extend([line, "\n"]),
            }
        }
    }
}

/// Takes the lines up to the matching `#end`, as each branch's condition and text.
fn branches<'a>(first: &'a str, lines: &mut std::str::Lines<'a>) -> Vec<(&'a str, String)> {
    let (mut branches, mut current, mut depth) = (Vec::new(), (first, String::new()), 0);
    for line in lines {
        let mut words = line.split_whitespace();
        match words.next() {
            Some("#end") if depth == 0 => break,
            Some("#elif" | "#else") if depth == 0 => {
                let next = (words.next().unwrap_or(""), String::new());
                branches.push(std::mem::replace(&mut current, next));
                continue;
            }
            Some("#if" | "#for") => depth += 1,
            Some("#end") => depth -= 1,
            _ => {}
        }
        current.1.extend([line, "\n"]);
    }
    branches.push(current);
    branches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn directives_nest_and_enables_come_first() {
        let template = "#for i in N\n#if OFF\nno\n#elif N\n#for w in a b\n$w$i\n#end\n#else\nno\n#end\n#end\nenable f16;";
        assert_eq!(expand(template, &[("N", 2)]), "enable f16;\nconst N = 2u;\na0\nb0\na1\nb1\n");
    }
}
