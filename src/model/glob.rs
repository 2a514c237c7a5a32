//! Redis-style globs: `*`, `?`, `[ea]`, `[^e]`, `[a-c]`, and `\` to escape.

/// A pattern over bytes. Matching takes at most the pattern's length times the text's.
#[derive(Clone, Copy, Debug)]
pub struct Glob<'a>(pub &'a [u8]);

impl<'a> Glob<'a> {
    /// The bytes that every match begins with.
    pub fn prefix(self) -> &'a [u8] {
        let literal = self.0.iter().take_while(|byte| !b"*?[\\".contains(byte)).count();
        &self.0[..literal]
    }

    pub fn matches(self, mut text: &[u8]) -> bool {
        let mut pattern = self.0;
        // Only the latest star is ever retried: what an earlier one could absorb, it can too.
        let mut star: Option<(&[u8], &[u8])> = None;
        while let [byte, rest @ ..] = text {
            if let [b'*', after @ ..] = pattern {
                (pattern, star) = (after, Some((after, text)));
            } else if let Some(after) = match_one(pattern, *byte) {
                (pattern, text) = (after, rest);
            } else if let Some((after, [_, absorbed @ ..])) = star {
                (pattern, text, star) = (after, absorbed, Some((after, absorbed)));
            } else {
                return false;
            }
        }
        pattern.iter().all(|&byte| byte == b'*')
    }
}

/// The rest of `pattern`, if its first item matches `byte`.
fn match_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (matched, rest) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (found, rest) = match_class(class, byte);
            (!found, rest)
        }
        [b'[', class @ ..] => match_class(class, byte),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    };
    matched.then_some(rest)
}

/// Whether the class holds `byte`, and what follows it. An unclosed class runs to the end.
fn match_class(mut class: &[u8], byte: u8) -> (bool, &[u8]) {
    let mut found = false;
    loop {
        let (low, high, rest) = match class {
            [] => return (found, class),
            [b']', rest @ ..] => return (found, rest),
            [b'\\', one, rest @ ..] => (one, one, rest),
            [from, b'-', to, rest @ ..] => (from.min(to), from.max(to), rest),
            [one, rest @ ..] => (one, one, rest),
        };
        found |= (*low..=*high).contains(&byte);
        class = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_item_matches_what_it_should() {
        for (pattern, yes, no) in [
            ("h?llo", "hello", "hllo"),
            ("h*llo", "heeello", "hell"),
            ("t[ea]st", "tast", "tist"),
            ("t[^e]st", "tast", "test"),
            ("[a-c]x", "bx", "dx"),
            ("[c-a]", "b", "d"),
            (r"a\*", "a*", "ab"),
            (r"[\]]", "]", "\\"),
            ("*a*b", "xaxab", "xaxba"),
            ("a**", "a", ""),
            ("[ab", "b", "["),
            ("", "", "a"),
        ] {
            assert!(Glob(pattern.as_bytes()).matches(yes.as_bytes()), "{pattern} {yes}");
            assert!(!Glob(pattern.as_bytes()).matches(no.as_bytes()), "{pattern} {no}");
        }
    }

    #[test]
    fn stars_match_an_empty_name() {
        assert!(Glob(b"*").matches(b"") && Glob(b"**").matches(b""));
    }

    /// A matcher that retried every star would not finish.
    #[test]
    fn many_stars_do_not_take_exponential_time() {
        let pattern = "a*".repeat(30) + "b";
        assert!(!Glob(pattern.as_bytes()).matches(&[b'a'; 60]));
    }
}
