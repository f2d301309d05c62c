"""Tests of constants that repeat names defined in a module that they cannot import."""

from prmbook.config.arm_settings import STUDY_KEYS, ArmSettings
from prmbook.config.constants import GENERATED_SOURCES
from prmbook.config.study_config import StudyConfig
from prmbook.data.synthetic import catalog


def test_generated_sources_equal_catalog_keys():
    assert sorted(GENERATED_SOURCES) == sorted(catalog.SOURCES)


def test_study_keys_are_study_fields_that_no_arm_has():
    assert sorted(STUDY_KEYS) == sorted(StudyConfig.model_fields.keys() - ArmSettings.model_fields.keys())
