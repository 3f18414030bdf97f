//! What a client is told when its request fails.

use profiler_pipeline::Refusal;
use tonic::{Code, Status};

use crate::clients::RequestError;

pub(super) fn stopping(_: impl std::error::Error) -> Status {
    RequestError::Stopping.into()
}

impl From<RequestError> for Status {
    fn from(error: RequestError) -> Self {
        let code = match &error {
            RequestError::Refused(refusal) => code_of(refusal),
            RequestError::Stopping => Code::Unavailable,
            RequestError::WrongAnswer => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}

fn code_of(refusal: &Refusal) -> Code {
    match refusal {
        Refusal::NoSuchProcess(_) | Refusal::NoSuchRecording(_) | Refusal::NoSuchSession(_) => Code::NotFound,
        Refusal::OutOfScope | Refusal::NotYours(_) | Refusal::NotOwner(..) => Code::PermissionDenied,
        Refusal::TooMany(_) | Refusal::TooManyOfYours(_) => Code::ResourceExhausted,
        Refusal::Traced { .. } | Refusal::EndedEarly(_) | Refusal::Kernel(_) => Code::FailedPrecondition,
    }
}
