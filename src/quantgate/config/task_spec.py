"""The old home of `AccuracyRule`. Import it from `config.schema`."""

from quantgate.config.schema import AccuracyRule as AccuracyRule
