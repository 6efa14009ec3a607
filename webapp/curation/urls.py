from django.urls import path

from webapp.api.generics import routes_of
from webapp.curation import api as rest
from webapp.curation import views

pages = [
    path("runs/<int:pk>/pass-rates/", views.pass_rates, name="run-pass-rates"),
    path("runs/<int:pk>/demonstrations/", views.save_demonstrations, name="run-demonstrations"),
    path("environments/<int:pk>/demonstrate/", views.demonstrate, name="demonstrate"),
    path("demonstration-jobs/<int:pk>/", views.demonstration_job, name="demonstration-job"),
    path("demonstration-jobs/<int:pk>/stop/", views.stop_job, name="demonstration-job-stop"),
    path("demonstration-jobs/<int:pk>/save/", views.save_job, name="demonstration-job-save"),
]
api = [
    *routes_of({"demonstration-jobs": rest.DemonstrationJobs}),
    path("runs/<int:pk>/pass-rates/", rest.PassRates.as_view(), name="run-pass-rates"),
    path("runs/<int:pk>/pass-rates/filter/", rest.PassRateFilter.as_view(), name="run-pass-rate-filter"),
    path("environments/<int:pk>/demonstrations/", rest.SavedSearches.as_view(), name="demonstrations"),
]
