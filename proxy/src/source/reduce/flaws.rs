//! Reads one field at a time, and notes what is wrong with those that cannot be used.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use model::{Protocol, parse_cidr, parse_ip};

#[derive(Default)]
pub struct Flaws {
    pub left_out: Vec<String>,
    pub warnings: Vec<(&'static str, String)>,
}

impl Flaws {
    pub fn check<T>(&mut self, parsed: Option<T>, field: &str, value: impl fmt::Debug, wanted: &str) -> Option<T> {
        if parsed.is_none() {
            self.left_out.push(format!("{field}: {value:?} is not {wanted}"));
        }
        parsed
    }

    pub fn ip(&mut self, field: &str, text: &str) -> Option<IpAddr> {
        let usable = parse_ip(text).filter(|address| !address.is_unspecified());
        self.check(usable, field, text, "an IP address")
    }

    pub fn ips<'a>(&mut self, field: &str, texts: impl Iterator<Item = &'a String>) -> Box<[IpAddr]> {
        sorted(non_blank(texts).filter_map(|text| self.ip(field, text)))
    }

    pub fn cidrs(&mut self, field: &str, texts: &[String]) -> Vec<IpNet> {
        non_blank(texts.iter()).filter_map(|text| self.check(parse_cidr(text), field, text, "a CIDR")).collect()
    }

    pub fn port(&mut self, field: &str, number: i32) -> Option<u16> {
        self.check(u16::try_from(number).ok().filter(|port| *port != 0), field, number, "a port from 1 to 65535")
    }

    pub fn optional_port(&mut self, field: &str, number: i32) -> Option<u16> {
        if number == 0 { None } else { self.port(field, number) }
    }

    /// The first of `choices` is the default.
    pub fn choice(&mut self, field: &str, text: &str, choices: &[&'static str]) -> Option<&'static str> {
        let found = choices.iter().find(|choice| text.is_empty() || **choice == text);
        found.copied().or_else(|| self.check(None, field, text, &format!("one of {}", choices.join(", "))))
    }

    pub fn protocol(&mut self, field: &str, text: &str) -> Option<Protocol> {
        let name = self.choice(field, text, &["TCP", "UDP", "SCTP"])?;
        Protocol::ALL.into_iter().find(|protocol| protocol.name().eq_ignore_ascii_case(name))
    }

    pub fn is_local_policy(&mut self, field: &str, text: &str) -> Option<bool> {
        Some(self.choice(field, text, &["Cluster", "Local"])? == "Local")
    }
}

pub fn non_blank<'a>(texts: impl Iterator<Item = &'a String>) -> impl Iterator<Item = &'a str> {
    texts.map(|text| text.trim()).filter(|text| !text.is_empty())
}

pub fn sorted<T: Ord>(items: impl Iterator<Item = T>) -> Box<[T]> {
    let mut items: Vec<T> = items.collect();
    items.sort_unstable();
    items.dedup();
    items.into()
}
