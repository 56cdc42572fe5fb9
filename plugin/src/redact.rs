//! Takes what looks like a credential out of text. The archive reads no Secret or ConfigMap, so this is a second line.

use std::sync::LazyLock;

use regex::Regex;

/// Each with what replaces it. None takes a quote, so JSON stays JSON.
const PATTERNS: [(&str, &str); 6] = [
    (r#"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-"]*(-----END [A-Z ]*-----)?"#, "REDACTED"),
    (r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*", "REDACTED"),
    (r#"(?i)\b(bearer|basic) [^\s"\\]{8,}"#, "$1 REDACTED"),
    (r#"(\w://)[^\s"/\\]*@"#, "${1}REDACTED@"),
    // A bootstrap token.
    (r"\b[a-z0-9]{6}\.[a-z0-9]{16}\b", "REDACTED"),
    (
        r#"(?i)((?:token|password|passwd|secret|api[-_]?key|key-data)(?:=|\\?": ?\\?"|: )(?:\\?")?)[^\s"\\&]+"#,
        "${1}REDACTED",
    ),
];

pub fn redact(text: &str) -> String {
    static COMPILED: LazyLock<[(Regex, &str); 6]> =
        LazyLock::new(|| PATTERNS.map(|(pattern, by)| (Regex::new(pattern).expect("it is valid"), by)));
    COMPILED.iter().fold(text.into(), |text, (pattern, by)| pattern.replace_all(&text, *by).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_in_plain_text_and_in_json() {
        let texts = [
            "--master=https://ann:hunter2@192.0.2.1:6443/",
            "cannot reach socks5://ann:p@hunter2@proxy",
            "Authorization: Bearer hunter2hunter2",
            "sent eyJhunter2hunter2.eyJzdWIiOiJ4.c2ln",
            "joins with abcdef.hunter2hunter2xx",
            "--api-token=hunter2 and ?access_token=hunter2&x=1",
            r#"{"password": "hunter2"} or password="hunter2""#,
            "client-key-data: hunter2",
            "-----BEGIN EC PRIVATE KEY-----\nhunter2\n-----END EC PRIVATE KEY-----",
        ];
        for text in texts {
            let in_json: String = serde_json::from_str(&redact(&serde_json::to_string(text).unwrap())).unwrap();
            assert!(!redact(text).contains("hunter2") && !in_json.contains("hunter2"), "{} {in_json}", redact(text));
        }
        let harmless =
            r#"{"service": "vault/token:http", "to": "https://192.0.2.1:6443/api", "image": "app@sha256:0a"}"#;
        assert_eq!(redact(harmless), harmless);
    }
}
