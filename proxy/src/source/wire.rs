//! Cuts the API server's lists and watches into objects as the bytes arrive.

use std::io::Write;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use flate2::write::GzDecoder;
use http_body_util::BodyExt;
use kube::client::Body;
use prost::Message;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::api;
use crate::config::Encoding;

const MAGIC: &[u8] = b"k8s\0";
/// etcd stores no object above 1.5 MiB by default.
const MAX_OBJECT_LEN: usize = 32 << 20;
/// A JSON list is held whole while it is parsed.
const MAX_JSON_LIST_LEN: usize = 2 << 30;

impl Encoding {
    pub fn decode<T: Message + Default + DeserializeOwned>(self, bytes: &[u8]) -> Result<T, Error> {
        match self {
            Self::Protobuf => Ok(T::decode(bytes)?),
            Self::Json => Ok(serde_json::from_slice(bytes)?),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", crate::with_causes(&**.0))]
    Transport(#[from] Box<kube::Error>),
    #[error("the API server sent nothing for {0:?}")]
    Silent(Duration),
    #[error("the API server answered {}: {:?}", .0.code, .0.message)]
    Status(api::Status),
    #[error("the API server answered 429: too many requests")]
    Overloaded(Duration),
    #[error("the API server's answer {0}")]
    Malformed(&'static str),
    #[error("the API server's answer does not decompress: {0}; set disable-compression in the kubeconfig")]
    Gzip(#[from] std::io::Error),
    #[error("{0}")]
    Protobuf(#[from] prost::DecodeError),
    #[error("{0}")]
    Json(#[from] serde_json::Error),
}

/// What wraps every top-level protobuf object.
#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = 2)]
    raw: Bytes,
}

#[derive(Message)]
struct ProtobufEvent {
    #[prost(string, tag = 1)]
    kind: String,
    #[prost(message, required, tag = 2)]
    object: RawExtension,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes = "bytes", tag = 1)]
    raw: Bytes,
}

#[derive(Deserialize)]
struct JsonEvent<'a> {
    #[serde(rename = "type")]
    kind: String,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
struct JsonList<'a> {
    metadata: api::ListMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

/// One response's body.
pub struct Reader {
    pub encoding: Encoding,
    body: Body,
    gzip: Option<Box<GzDecoder<Vec<u8>>>>,
    /// What has arrived, and is not in the buffer yet.
    arrived: Bytes,
    buffer: BytesMut,
    patience: Duration,
    list: ListProgress,
    /// The list's resource version, once it has been read.
    pub list_version: String,
}

enum ListProgress {
    NotStarted,
    Protobuf { remaining: usize },
    Json(std::vec::IntoIter<Bytes>),
}

impl Reader {
    /// Fails if the response is an error. `patience` bounds each wait for more bytes.
    pub async fn open(response: http::Response<Body>, patience: Duration) -> Result<Self, Error> {
        let (head, body) = response.into_parts();
        let media_type = head.headers.get(http::header::CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
        let is_protobuf = media_type.starts_with(Encoding::Protobuf.media_type().as_bytes());
        let encoding = if is_protobuf { Encoding::Protobuf } else { Encoding::Json };
        let is_compressed = head.headers.get(http::header::CONTENT_ENCODING).is_some_and(|value| value == "gzip");
        let gzip = is_compressed.then(|| GzDecoder::new(Vec::new()).into());
        let (list, (arrived, buffer, list_version)) = (ListProgress::NotStarted, Default::default());
        let mut reader = Self { encoding, body, gzip, arrived, buffer, patience, list, list_version };
        if head.status.is_success() {
            return Ok(reader);
        }
        if head.status == http::StatusCode::TOO_MANY_REQUESTS {
            let seconds =
                head.headers.get(http::header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
            return Err(Error::Overloaded(Duration::from_secs(seconds.unwrap_or(1))));
        }
        let bytes = reader.rest(MAX_OBJECT_LEN).await?;
        let bytes = if is_protobuf { unwrap_envelope(bytes)? } else { bytes };
        let message = encoding.decode::<api::Status>(&bytes).map(|status| status.message).unwrap_or_default();
        Err(Error::Status(api::Status { code: head.status.as_u16().into(), message }))
    }

    /// The next object of a list.
    pub async fn item(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            match &mut self.list {
                ListProgress::NotStarted => self.list = self.start_list().await?,
                ListProgress::Json(items) => return Ok(items.next()),
                ListProgress::Protobuf { remaining: 0 } => return self.rest(MAX_OBJECT_LEN).await.map(|_| None),
                &mut ListProgress::Protobuf { remaining } => {
                    let (field, header_len, length) = self.field_header().await?;
                    let bytes = self.take(length).await?;
                    let remaining =
                        remaining.checked_sub(header_len + length).ok_or(Error::Malformed("overruns its length"))?;
                    self.list = ListProgress::Protobuf { remaining };
                    match field {
                        1 => self.list_version = api::ListMetadata::decode(bytes)?.resource_version,
                        2 => return Ok(Some(bytes)),
                        _ => {}
                    }
                }
            }
        }
    }

    /// The next event of a watch: its type and its object.
    pub async fn event(&mut self) -> Result<Option<(String, Bytes)>, Error> {
        if self.buffer.is_empty() && !self.read_more().await? {
            return Ok(None);
        }
        if self.encoding == Encoding::Json {
            let line = self.line().await?;
            let event: JsonEvent<'_> = serde_json::from_slice(&line)?;
            return Ok(Some((event.kind, line.slice_ref(event.object.get().as_bytes()))));
        }
        let length = self.take(4).await?.get_u32() as usize;
        let event = ProtobufEvent::decode(self.take(length).await?)?;
        Ok(Some((event.kind, unwrap_envelope(event.object.raw)?)))
    }

    async fn start_list(&mut self) -> Result<ListProgress, Error> {
        if self.encoding == Encoding::Json {
            let bytes = self.rest(MAX_JSON_LIST_LEN).await?;
            let list: JsonList<'_> = serde_json::from_slice(&bytes)?;
            self.list_version = list.metadata.resource_version;
            let items = list.items.into_iter().flatten().map(|item| bytes.slice_ref(item.get().as_bytes()));
            return Ok(ListProgress::Json(items.collect::<Vec<_>>().into_iter()));
        }
        if self.take(MAGIC.len()).await? != MAGIC {
            return Err(Error::Malformed("is not Kubernetes protobuf"));
        }
        // The list is the envelope's second field. Step into it, so that it is never held whole.
        loop {
            match self.field_header().await? {
                (2, _, remaining) => return Ok(ListProgress::Protobuf { remaining }),
                (_, _, length) => drop(self.take(length).await?),
            }
        }
    }

    /// A length-delimited field's number, the size of its header, and its length.
    async fn field_header(&mut self) -> Result<(u64, usize, usize), Error> {
        loop {
            let mut rest = &self.buffer[..];
            let mut varint = || prost::encoding::decode_varint(&mut rest);
            match varint().and_then(|key| Ok((key, varint()?))) {
                Ok((key, length)) => {
                    let header_len = self.buffer.len() - rest.len();
                    self.buffer.advance(header_len);
                    return Ok((key >> 3, header_len, usize::try_from(length).unwrap_or(usize::MAX)));
                }
                Err(error) if self.buffer.len() >= 20 => return Err(error.into()),
                Err(_) => self.need_more().await?,
            }
        }
    }

    async fn line(&mut self) -> Result<Bytes, Error> {
        let mut searched = 0;
        loop {
            if let Some(end) = self.buffer[searched..].iter().position(|byte| *byte == b'\n') {
                return self.take(searched + end + 1).await;
            }
            searched = within(self.buffer.len(), MAX_OBJECT_LEN)?;
            self.need_more().await?;
        }
    }

    async fn take(&mut self, length: usize) -> Result<Bytes, Error> {
        while self.buffer.len() < within(length, MAX_OBJECT_LEN)? {
            self.need_more().await?;
        }
        Ok(self.buffer.split_to(length).freeze())
    }

    async fn rest(&mut self, limit: usize) -> Result<Bytes, Error> {
        while self.read_more().await? {
            within(self.buffer.len(), limit)?;
        }
        Ok(std::mem::take(&mut self.buffer).freeze())
    }

    async fn need_more(&mut self) -> Result<(), Error> {
        if self.read_more().await? { Ok(()) } else { Err(Error::Malformed("ends early")) }
    }

    /// Returns false at the end of the body.
    async fn read_more(&mut self) -> Result<bool, Error> {
        let before = self.buffer.len();
        while self.buffer.len() == before {
            if !self.arrived.is_empty() {
                self.unpack()?;
                continue;
            }
            let frame = tokio::time::timeout(self.patience, self.body.frame())
                .await
                .map_err(|_| Error::Silent(self.patience))?;
            let Some(frame) = frame.transpose().map_err(Box::new)? else {
                self.buffer.extend_from_slice(&self.gzip.take().map_or(Ok(Vec::new()), |gzip| gzip.finish())?);
                break;
            };
            self.arrived = frame.into_data().unwrap_or_default();
        }
        Ok(self.buffer.len() > before)
    }

    /// One write inflates only a few dozen KiB, however well they were compressed.
    fn unpack(&mut self) -> Result<(), Error> {
        let Some(gzip) = &mut self.gzip else {
            self.buffer.extend_from_slice(&std::mem::take(&mut self.arrived));
            return Ok(());
        };
        match gzip.write(&self.arrived)? {
            0 => return Err(Error::Malformed("goes on after its end")),
            taken => self.arrived.advance(taken),
        }
        self.buffer.extend_from_slice(gzip.get_ref());
        gzip.get_mut().clear();
        Ok(())
    }
}

fn within(length: usize, limit: usize) -> Result<usize, Error> {
    if length <= limit { Ok(length) } else { Err(Error::Malformed("is larger than Fairlead's limit")) }
}

fn unwrap_envelope(mut bytes: Bytes) -> Result<Bytes, Error> {
    if !bytes.starts_with(MAGIC) {
        return Err(Error::Malformed("is not Kubernetes protobuf"));
    }
    bytes.advance(MAGIC.len());
    Ok(Envelope::decode(bytes)?.raw)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
    }

    fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
        let mut field = vec![number << 3 | 2];
        prost::encoding::encode_varint(bytes.len() as u64, &mut field);
        [&field, bytes].concat()
    }

    /// With the most that was held at once.
    async fn items_of(compressed: Vec<u8>) -> Result<(Vec<Bytes>, usize), Error> {
        let head = http::Response::builder().header("content-type", Encoding::Protobuf.media_type());
        let response = head.header("content-encoding", "gzip").body(compressed.into()).unwrap();
        let (mut reader, mut items, mut most) = (Reader::open(response, Duration::from_secs(5)).await?, Vec::new(), 0);
        while let Some(item) = reader.item().await? {
            items.push(item);
            most = most.max(reader.buffer.len());
        }
        Ok((items, most))
    }

    #[tokio::test]
    async fn a_compressed_list_is_read_a_little_at_a_time_and_only_if_it_is_whole() {
        let items = Vec::from_iter((0..2000u32).map(|number| Bytes::from(number.to_be_bytes().repeat(500))));
        let list = Vec::from_iter(items.iter().flat_map(|item| field(2, item)));
        let whole = gzip(&[MAGIC, &field(2, &list)].concat());
        let (found, most) = items_of(whole.clone()).await.unwrap();
        assert!(found == items && most < 128 << 10, "{} items, with {most} bytes held", found.len());

        let mut altered = whole.clone();
        altered[whole.len() - 6] ^= 1;
        let cut = [5, whole.len() / 2, whole.len() - 1].map(|length| whole[..length].to_vec());
        for bad in cut.into_iter().chain([altered, [&whole[..], b"more"].concat(), list]) {
            assert!(items_of(bad).await.is_err());
        }
    }
}
